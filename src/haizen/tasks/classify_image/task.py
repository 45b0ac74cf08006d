"""An image file in, ranked labels out."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from haizen.core.predictor import Signature
from haizen.core.tensors import Tensors
from haizen.modalities.image.decode import ImageData
from haizen.tasks.base import Prepared, Task
from haizen.tasks.classify_image.config import ClassifyImageConfig
from haizen.tasks.common.classes.classifier import Classifier
from haizen.tasks.common.classes.config import CLASSIFIED
from haizen.tasks.common.features import Features, of_pixels
from haizen.tasks.common.images.config import PIXELS_INPUT
from haizen.tasks.common.images.image_fit import fit_image
from haizen.tasks.compiling import TaskCompiler
from haizen.tasks.prepared import ApproximateFeeds


class ClassifyImage(Classifier, Task[ClassifyImageConfig]):
    config_type = ClassifyImageConfig
    signature = Signature("classify", "image", "classes", schema=CLASSIFIED)
    is_slow_to_prepare = True

    def __init__(self, config: ClassifyImageConfig, graph: Signature, folder: Path) -> None:
        Task.__init__(self, config, graph, folder)
        Classifier.__init__(self, config.classes, graph)

    @staticmethod
    def compiler() -> TaskCompiler[Any]:
        from haizen.tasks.classify_image.compiling import ClassifyImageCompiler

        return ClassifyImageCompiler()

    def prepare(
        self, instance: ImageData, parameters: Mapping[str, Any], notices: dict[str, str]
    ) -> Prepared:
        # Normalisation is part of the task's graph, so it takes the pixels as they are.
        feeds = _feeds(instance, self.config)
        if not self.config.image.fast:
            return Prepared(feeds)
        return Prepared(ApproximateFeeds(feeds, lambda: _feeds(instance, self.config.with_exact_decoding())))

    def input_features(self, feeds: Tensors) -> Features:
        return of_pixels(feeds[PIXELS_INPUT][0])


def _feeds(instance: ImageData, config: ClassifyImageConfig) -> Tensors:
    return {PIXELS_INPUT: fit_image(instance, config.image)[None]}
