"""Recognise and compile an image embedding."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from msgspec.structs import replace

from haizen.artifacts.files import ModelFiles
from haizen.core.model_spec import ModelSpec
from haizen.core.tensors import Array
from haizen.tasks.common.graph_outputs import keep_only
from haizen.tasks.common.images.architectures import kind_of_model
from haizen.tasks.common.images.config import ImageSettings
from haizen.tasks.common.images.image_config import settings_in
from haizen.tasks.common.images.library import Answers, image_library
from haizen.tasks.common.images.one_picture import (
    PictureCompiler,
    outputs_for_noise,
    picture_input,
    refuse_preprocess,
)
from haizen.tasks.compiling import Loaded, SavedGraph
from haizen.tasks.config_files import UnknownTask, read_config
from haizen.tasks.embed_image.config import EmbedImageConfig
from haizen.tasks.embed_image.outputs import output_to_read, pooled
from haizen.tasks.library import Library

_CLIP_PROJECTION = 512  # transformers' default.


class EmbedImageCompiler(PictureCompiler[EmbedImageConfig]):
    exports_the_head = False
    exported_outputs = None

    def recognise(self, files: ModelFiles, graph: onnx.GraphProto | None) -> EmbedImageConfig | None:
        if kind_of_model(read_config(files, "config.json")) != "backbone":
            return None
        try:
            return EmbedImageConfig(_exact(settings_in(files)))
        except UnknownTask as reason:
            raise UnknownTask(
                f"{reason}; --task embed-image with --preprocess can say how its photos are prepared"
            ) from None

    def recognise_as_named(self, files: ModelFiles, graph: onnx.GraphProto | None) -> EmbedImageConfig | None:
        """Also takes a classifier's weights, which are then imported without their head."""
        if kind_of_model(read_config(files, "config.json")) != "classifier":
            return self.recognise(files, graph)
        if graph is not None and not files.spec.preprocess:
            raise UnknownTask("its config.json describes a classifier, so the graph ends in classes")
        return None if graph is not None else EmbedImageConfig(_exact(settings_in(files)))

    def transformers_class(self, files: ModelFiles) -> tuple[str, dict[str, Any]] | None:
        config = read_config(files, "config.json")
        match config.get("architectures"):
            case ["CLIPModel"]:
                # The whole model takes this size from the top of its config, and the tower from its own part.
                size = config.get("projection_dim", _CLIP_PROJECTION)
                return "CLIPVisionModelWithProjection", {"projection_dim": size}
            case ["CLIPVisionModelWithProjection" as name]:
                return name, {}
            case ["SiglipModel"]:
                return "SiglipVisionModel", {}
        return None

    def library(
        self, config: EmbedImageConfig, files: ModelFiles, loaded: Loaded
    ) -> Callable[[], Library] | None:
        answers = _Vectors(files.spec.pooling, bool(files.spec.normalize))
        return image_library(files, config.image.std, loaded.model, loaded.has_weights, answers)

    def fitted(
        self, known: EmbedImageConfig | None, graph: SavedGraph, spec: ModelSpec
    ) -> tuple[EmbedImageConfig, list[str]]:
        if known:
            refuse_preprocess(spec)
        config = known or EmbedImageConfig(_from_the_flags(graph, spec))
        self.check_fits(config, graph.signature)
        pooling = spec.pooling or config.pooling
        if pooling not in (None, "cls", "mean"):
            raise UnknownTask(f"a picture's tokens are pooled by cls or mean, and not by {pooling}")
        outputs = outputs_for_noise(graph, config.image, config.image.crop)
        name = output_to_read(outputs, pooling)
        if name == "logits" and not known:
            raise UnknownTask(f"its output {name!r} holds a classifier's scores; export it without its head")
        config = replace(
            config,
            output=name,
            pooling=pooling,
            dimensions=len(pooled(outputs[name][0], pooling)),
            normalize=config.normalize if spec.normalize is None else spec.normalize,
        )
        how = f", pooled by {pooling}" if pooling else ""
        note = f"The vector is the output {name!r}{how}, of {config.dimensions} numbers."
        return config, [note if known else f"{note} {config.image.described()}"]

    def fold_preprocessing(self, config: EmbedImageConfig, graph: SavedGraph) -> bool:
        keep_only(graph.model.graph, config.output, is_first_token=config.pooling == "cls")
        return super().fold_preprocessing(config, graph)


def _from_the_flags(graph: SavedGraph, spec: ModelSpec) -> ImageSettings:
    given = picture_input(graph, spec)
    if given.size is None:
        raise given.without_a_size()
    return _exact(replace(given.preprocessing.for_size(*given.size), planes=given.planes))


def _exact(image: ImageSettings) -> ImageSettings:
    """Vectors are stored and compared with the library's, and the fast decoder would move them too far."""
    return replace(image, fast=False)


@dataclass(frozen=True)
class _Vectors(Answers):
    pooling: str | None
    normalize: bool
    has_a_head = False

    def of_timm(self, output: Any) -> Array:
        return self._vector(output.numpy())

    def of_transformers(self, model: Any, processor: Any, picture: Any) -> Array:
        given = model(**processor(picture, return_tensors="pt"))
        outputs = {name: value.numpy() for name, value in given.items() if hasattr(value, "numpy")}
        return self._vector(outputs[output_to_read(outputs, self.pooling)][0])

    def _vector(self, output: Array) -> Array:
        vector = pooled(output, self.pooling)
        return vector / np.linalg.norm(vector) if self.normalize else vector
