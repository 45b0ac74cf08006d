"""Recognise and compile an image classifier."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from msgspec.structs import replace
from PIL import Image

from haizen.artifacts.files import ModelFiles
from haizen.core.errors import SetupError
from haizen.core.predictor import Signature
from haizen.core.tensors import Shapes, Tensors, TensorSpec
from haizen.tasks.classify_image.config import ClassifyImageConfig
from haizen.tasks.common.classes.activation import fitted_to_the_graph, notes_on
from haizen.tasks.common.classes.recognition import UnknownPreprocessing, timm_classes, transformers_classes
from haizen.tasks.common.images.compiling import Normalisation
from haizen.tasks.common.images.config import PIXELS_INPUT
from haizen.tasks.common.images.image_config import (
    check_that_timm_says_enough,
    processor_of,
    timm_settings,
    transformers_settings,
)
from haizen.tasks.common.images.library import image_library
from haizen.tasks.compiling import Loaded, SavedGraph, TaskCompiler
from haizen.tasks.config_files import UnknownTask, read_config
from haizen.tasks.library import Library


class ClassifyImageCompiler(TaskCompiler[ClassifyImageConfig]):
    family = "image"
    usual_batch_sizes = (1, 2)
    index_inputs = ()

    def recognise(self, files: ModelFiles, graph: onnx.GraphProto | None) -> ClassifyImageConfig | None:
        config = read_config(files, "config.json")
        names = config.get("architectures") or ()
        if any("ForObjectDetection" in name for name in names):
            return None
        is_timms = "architecture" in config
        if not is_timms and not any("ForImageClassification" in name for name in names):
            raise UnknownTask("its config.json does not name an image classifier")
        classes = timm_classes(config) if is_timms else transformers_classes(config)
        try:
            if is_timms:
                check_that_timm_says_enough(config, files)
                return ClassifyImageConfig(timm_settings(config), classes)
            if not (processor := processor_of(files)):
                raise UnknownTask("it has no preprocessor_config.json")
            return ClassifyImageConfig(
                transformers_settings(processor, config.get("model_type", "")), classes
            )
        except UnknownTask as reason:
            raise UnknownPreprocessing(reason, classes) from None

    def library(
        self, config: ClassifyImageConfig, files: ModelFiles, loaded: Loaded
    ) -> Callable[[], Library] | None:
        return image_library(files, config.image.std, loaded.model, loaded.has_weights)

    def check_fits(self, config: ClassifyImageConfig, graph: Signature) -> None:
        shape, inputs = config.input_shape, ", ".join(map(str, graph.inputs))
        if len(graph.inputs) != 1 or graph.inputs[0].dtype != "float32" or not graph.inputs[0].accepts(shape):
            raise UnknownTask(f"its config describes float32 images of {list(shape)}, but it takes {inputs}")

    def fold_preprocessing(self, config: ClassifyImageConfig, graph: SavedGraph) -> bool:
        batch = (graph.signature.inputs[0].shape or (None,))[0]
        _normalisation(config).fold_into(graph, [batch or "batch", *config.image.crop, 3])
        return True

    def graph_feeds(self, config: ClassifyImageConfig, graph: Signature, feeds: Tensors) -> Tensors:
        return _normalisation(config).applied(feeds[PIXELS_INPUT], graph)

    def bucket(self, shapes: Shapes, graph: Signature, task_inputs: Sequence[TensorSpec]) -> Shapes:
        (shape,), (pixels,) = super().bucket(shapes, graph, task_inputs).values(), task_inputs
        wanted = (shape[0], *shape[2:], 3) if shape[1] == 3 else shape
        if not pixels.accepts(wanted):
            crop = "x".join(map(str, (pixels.shape or ())[1:3]))
            raise SetupError(
                f"--input-shapes gives {list(shape)}, but the model's config crops images to {crop}"
            )
        return {pixels.name: wanted}

    def probes(
        self, config: ClassifyImageConfig, buckets: Sequence[Shapes], prepare: Callable[[Any], Tensors]
    ) -> list[Tensors]:
        """Returns pictures of blurred noise, from coarse to fine."""
        random = np.random.default_rng(0)
        noises = (random.integers(0, 256, (side, side, 3), np.uint8) for side in (4, 8, 16, 32))
        pictures = (Image.fromarray(noise).resize(config.image.crop[::-1]) for noise in noises)
        return [{PIXELS_INPUT: np.array(picture)[None]} for picture in pictures]

    def with_answers(
        self, config: ClassifyImageConfig, model: onnx.ModelProto, answers: Sequence[Tensors]
    ) -> tuple[ClassifyImageConfig, list[str]]:
        classes = fitted_to_the_graph(config.classes, model, answers)
        return replace(config, classes=classes), notes_on(config.classes, classes)


def _normalisation(config: ClassifyImageConfig) -> Normalisation:
    return Normalisation(config.image.mean, config.image.std, config.image.channels, config.planes)
