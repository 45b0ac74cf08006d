"""An image file in, one vector out."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from haizen.core.predictor import Signature
from haizen.core.task_schema import BOOLEAN, VECTOR, ModelFacts, RequestParameter, TaskSchema
from haizen.core.tensors import Tensors
from haizen.modalities.image.decode import ImageData
from haizen.modalities.vectors import checked_vector
from haizen.tasks.base import Prepared, Task
from haizen.tasks.common.features import Features, of_pixels
from haizen.tasks.common.images.config import PIXELS_INPUT
from haizen.tasks.common.images.image_fit import fit_image
from haizen.tasks.common.parameters import is_on
from haizen.tasks.common.vectors import COSINE_AGREEMENT, EMBEDDING_OUTPUT, length_of, vectors_agree
from haizen.tasks.compiling import TaskCompiler
from haizen.tasks.embed_image.config import EmbedImageConfig
from haizen.tasks.embed_image.outputs import pooled

_SCHEMA = TaskSchema(
    VECTOR,
    (EMBEDDING_OUTPUT,),
    (RequestParameter("normalize", "Scale the vector to a length of 1", BOOLEAN),),
)


class EmbedImage(Task[EmbedImageConfig]):
    config_type = EmbedImageConfig
    signature = Signature("embed-image", "image", "vector", schema=_SCHEMA)
    is_slow_to_prepare = True
    agreement = COSINE_AGREEMENT

    def __init__(self, config: EmbedImageConfig, graph: Signature, folder: Path) -> None:
        super().__init__(config, graph, folder)
        self.facts = ModelFacts(dimensions=config.dimensions)

    @staticmethod
    def compiler() -> TaskCompiler[Any]:
        from haizen.tasks.embed_image.compiling import EmbedImageCompiler

        return EmbedImageCompiler()

    def prepare(
        self, instance: ImageData, parameters: Mapping[str, Any], notices: dict[str, str]
    ) -> Prepared:
        return Prepared({PIXELS_INPUT: fit_image(instance, self.config.image)[None]})

    def read(self, feeds: Tensors, outputs: Tensors) -> Tensors:
        return {"embedding": pooled(outputs[self.config.output][0], self.config.pooling)}

    def present(self, numbers: Tensors, parameters: Mapping[str, Any], context: Any) -> Any:
        vector = checked_vector(numbers["embedding"])
        if is_on(parameters, "normalize", self.config.normalize):
            return checked_vector(vector / length_of(vector))
        return vector

    def agrees(self, numbers: Tensors, reference: Tensors) -> bool:
        return vectors_agree(numbers["embedding"], reference["embedding"])

    def input_features(self, feeds: Tensors) -> Features:
        return of_pixels(feeds[PIXELS_INPUT][0])
