"""Recognise and compile a detector."""

from collections.abc import Callable, Sequence
from typing import Any

import onnx

from haizen.artifacts.files import ModelFiles
from haizen.core.model_spec import ModelSpec
from haizen.core.predictor import Signature
from haizen.core.tensors import Shapes, Tensors
from haizen.tasks.common.images.compiling import EXAMPLE_SHAPES, photos_of_several_sizes
from haizen.tasks.common.images.config import PIXELS_INPUT
from haizen.tasks.common.images.image_config import processor_of
from haizen.tasks.common.images.library import image_library
from haizen.tasks.compiling import Loaded, SavedGraph, TaskCompiler
from haizen.tasks.config_files import UnknownTask, read_config
from haizen.tasks.detect.config import DetectConfig
from haizen.tasks.detect.fitting import detect_task, normalisation_of, picture_input
from haizen.tasks.detect.recognition import detr_config
from haizen.tasks.detect.settings import read_detection
from haizen.tasks.library import Library


class DetectCompiler(TaskCompiler[DetectConfig]):
    family = "image"
    exported_outputs = 2
    joins_requests = False  # Its outputs may have no batch axis, and its inputs no common size.
    index_inputs = ()

    def recognise(self, files: ModelFiles, graph: onnx.GraphProto | None) -> DetectConfig | None:
        config = read_config(files, "config.json")
        names = config.get("architectures") or ()
        if "DetrForObjectDetection" in names:
            return detr_config(config, processor_of(files))
        if any("ForObjectDetection" in name for name in names):
            raise UnknownTask(
                "only DETR's post-processing is known; --detection describes another detector's"
            )
        return None

    def library(
        self, config: DetectConfig, files: ModelFiles, loaded: Loaded
    ) -> Callable[[], Library] | None:
        return image_library(files, config.std)

    def example_shapes(self, spec: ModelSpec) -> list[Shapes]:
        given = read_detection(spec.detection_text)
        has_a_size = {"width", "height"} <= given.keys()
        return [{"image": (1, 3, given["height"], given["width"])}] if has_a_size else EXAMPLE_SHAPES

    def check_fits(self, config: DetectConfig, graph: Signature) -> None:
        inputs = ", ".join(map(str, graph.inputs))
        if picture_input(graph) is None:
            raise UnknownTask(f"it takes {inputs}, not one picture")
        if config.resize == "shorter-side" and None not in (graph.inputs[0].shape or ())[1:]:
            raise UnknownTask(f"its config describes pictures of varying size, but it takes {inputs}")

    def fitted(
        self, known: DetectConfig | None, graph: SavedGraph, spec: ModelSpec
    ) -> tuple[DetectConfig, list[str]]:
        config, note = detect_task(graph, read_detection(spec.detection_text), known)
        return config, [note] + ["A detector runs each picture alone."] * bool(spec.batch_sizes)

    def with_labels(self, config: DetectConfig, names: tuple[str, ...], graph: SavedGraph) -> DetectConfig:
        """Counts the classes in the graph's outputs, since the names may leave out the background."""
        return detect_task(graph, {"labels": list(names)}, config)[0]

    def fold_preprocessing(self, config: DetectConfig, graph: SavedGraph) -> bool:
        normalisation_of(config).fold_into(
            graph, [1, config.height or "haizen_height", config.width or "haizen_width", 3]
        )
        return True

    def graph_feeds(self, config: DetectConfig, graph: Signature, feeds: Tensors) -> Tensors:
        return normalisation_of(config).applied(feeds[PIXELS_INPUT], graph)

    def examples(self, config: DetectConfig, buckets: Sequence[Shapes]) -> Sequence[Any]:
        return photos_of_several_sizes()
