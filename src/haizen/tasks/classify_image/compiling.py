"""Recognise and compile an image classifier."""

import math
from collections.abc import Callable, Sequence

import onnx
from msgspec.structs import replace

from haizen.artifacts.files import ModelFiles
from haizen.core.model_spec import ModelSpec
from haizen.core.tensors import Tensors
from haizen.modalities.image.decode import ImageData
from haizen.tasks.classify_image.config import ClassifyImageConfig
from haizen.tasks.common.classes.activation import fitted_to_the_graph, notes_on
from haizen.tasks.common.classes.recognition import UnknownPreprocessing, timm_classes, transformers_classes
from haizen.tasks.common.images.architectures import kind_of_model
from haizen.tasks.common.images.config import USUAL_OVERSAMPLING
from haizen.tasks.common.images.image_config import settings_in
from haizen.tasks.common.images.image_fit import least_oversampling
from haizen.tasks.common.images.library import image_library
from haizen.tasks.common.images.one_picture import PictureCompiler
from haizen.tasks.compiling import Loaded, SavedGraph
from haizen.tasks.config_files import UnknownTask, is_timms, read_config
from haizen.tasks.library import Library


class ClassifyImageCompiler(PictureCompiler[ClassifyImageConfig]):
    def recognise(self, files: ModelFiles, graph: onnx.GraphProto | None) -> ClassifyImageConfig | None:
        config = read_config(files, "config.json")
        if (kind := kind_of_model(config)) is None:
            raise UnknownTask("its config.json does not name an image classifier")
        if kind != "classifier":
            return None
        classes = timm_classes(config) if is_timms(config) else transformers_classes(config)
        try:
            return ClassifyImageConfig(settings_in(files), classes)
        except UnknownTask as reason:
            raise UnknownPreprocessing(reason, classes) from None

    def library(
        self, config: ClassifyImageConfig, files: ModelFiles, loaded: Loaded
    ) -> Callable[[], Library] | None:
        return image_library(files, config.image.std, loaded.model, loaded.has_weights)

    def fitted(
        self, known: ClassifyImageConfig | None, graph: SavedGraph, spec: ModelSpec
    ) -> tuple[ClassifyImageConfig, list[str]]:
        config, notes = super().fitted(known, graph, spec)
        # A bundle that is compiled again must earn its cheaper decoding again.
        return _oversampled(config, USUAL_OVERSAMPLING), notes

    def with_answers(
        self, config: ClassifyImageConfig, model: onnx.ModelProto, answers: Sequence[Tensors]
    ) -> tuple[ClassifyImageConfig, list[str]]:
        classes = fitted_to_the_graph(config.classes, model, answers)
        return replace(config, classes=classes), notes_on(config.classes, classes)

    def with_cheaper_decoding(
        self, config: ClassifyImageConfig, samples: Sequence[ImageData]
    ) -> ClassifyImageConfig:
        """Goes only as far as these photos do, since they say nothing of a coarser picture."""
        if not config.image.fast:
            return config
        least = min([USUAL_OVERSAMPLING, *(least_oversampling(each, config.image) for each in samples)])
        return _oversampled(config, math.floor(least * 100) / 100)


def _oversampled(config: ClassifyImageConfig, oversampling: float) -> ClassifyImageConfig:
    return replace(config, image=replace(config.image, oversampling=oversampling))
