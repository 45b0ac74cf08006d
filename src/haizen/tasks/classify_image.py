"""An image file in, ranked labels out."""

from collections.abc import Mapping

from haizen.core.predictor import Signature
from haizen.core.tensors import Tensors
from haizen.modalities.image.decode import ImageData
from haizen.tasks.classify import Classifier
from haizen.tasks.config import PIXELS_INPUT, ClassifyImageConfig
from haizen.tasks.image_fit import fit_image


class ClassifyImage(Classifier):
    signature = Signature("classify", "image", "classes")
    padding: Mapping[str, int] | None = None

    def __init__(self, config: ClassifyImageConfig, graph: Signature) -> None:
        super().__init__(config.classes, graph)
        self._image = config.image

    def prepare(self, instance: ImageData, notices: dict[str, str]) -> Tensors:
        # Normalisation is part of the task's graph, so it takes the pixels as they are.
        return {PIXELS_INPUT: fit_image(instance, self._image)[None]}
