"""Recognise and compile a semantic segmenter."""

import base64
import io
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from msgspec.structs import replace
from PIL import Image

from haizen.artifacts.files import ModelFiles
from haizen.core.model_spec import ModelSpec
from haizen.core.tensors import Array, Shapes, Tensors
from haizen.tasks.common.classes.recognition import transformers_classes
from haizen.tasks.common.images.architectures import kind_of_model
from haizen.tasks.common.images.compiling import EXAMPLE_SHAPES, photos_of_several_sizes
from haizen.tasks.common.images.config import ImageSettings
from haizen.tasks.common.images.image_config import settings_in
from haizen.tasks.common.images.library import Answers, image_library
from haizen.tasks.common.images.one_picture import PictureCompiler, picture_input, refuse_preprocess
from haizen.tasks.compiling import Loaded, SavedGraph
from haizen.tasks.config_files import UnknownTask, read_config
from haizen.tasks.library import Library
from haizen.tasks.segment.config import SegmentConfig
from haizen.tasks.segment.outputs import BACKGROUND, with_its_output

_SHORTER_SIDE = 520  # The transforms of all torchvision's segmentation weights resize to this.
_MIN_SHARE_AS_THE_LIBRARY = 0.995  # Rounding changes the class of a pixel where two scores tie.


class SegmentCompiler(PictureCompiler[SegmentConfig]):
    joins_requests = False  # One picture already keeps a core busy, and its scores are large.
    usual_batch_sizes = ()

    def recognise(self, files: ModelFiles, graph: onnx.GraphProto | None) -> SegmentConfig | None:
        config = read_config(files, "config.json")
        if kind_of_model(config) != "segmenter":
            return None
        labels = transformers_classes(config).labels
        try:
            image = settings_in(files)
            if image.resize != image.crop:
                raise UnknownTask("its image processor crops, so the edges of a picture would have no class")
        except UnknownTask as reason:
            raise UnknownTask(
                f"{reason}; --task segment with --preprocess can say how its photos are prepared"
            ) from None
        return SegmentConfig(replace(image, fast=False), labels)

    def library(
        self, config: SegmentConfig, files: ModelFiles, loaded: Loaded
    ) -> Callable[[], Library] | None:
        return image_library(files, config.image.std, loaded.model, answers=_Maps())

    def example_shapes(self, spec: ModelSpec) -> list[Shapes]:
        return EXAMPLE_SHAPES

    def fitted(
        self, known: SegmentConfig | None, graph: SavedGraph, spec: ModelSpec
    ) -> tuple[SegmentConfig, list[str]]:
        if known:
            refuse_preprocess(spec)
            asked = {shape[1:] for shapes in graph.asked_shapes for shape in shapes.values()}
            if asked - {(known.input_shape or ())[1:]}:
                raise UnknownTask("its config says how photos are resized, and --input-shapes differs")
        config = known or SegmentConfig(_from_the_flags(graph, spec))
        self.check_fits(config, graph.signature)
        config = with_its_output(config, graph)
        notes = [f"The output {config.output!r} scores {len(config.labels)} classes."]
        if config.threshold is not None:
            notes = [f"A pixel is of class 1 where the output {config.output!r} is over {config.threshold}."]
        if not config.input_shape:
            notes.append(
                f"A photo's shorter side is resized to {_SHORTER_SIDE}, as for torchvision's models. "
                "--input-shapes gives one size for all photos instead."
            )
        elif not known:
            notes.append(config.image.described())
        return config, notes + ["A segmenter runs each picture alone."] * bool(spec.batch_sizes)

    def with_labels(self, config: SegmentConfig, names: tuple[str, ...], graph: SavedGraph) -> SegmentConfig:
        """A graph with one channel may have one label, which names what it finds."""
        is_the_object = config.threshold is not None and len(names) == 1
        return super().with_labels(config, (BACKGROUND, *names) if is_the_object else names, graph)

    def probes(
        self, config: SegmentConfig, buckets: Sequence[Shapes], prepare: Callable[[Any], Tensors]
    ) -> list[Tensors]:
        return list(map(prepare, photos_of_several_sizes()))


def _from_the_flags(graph: SavedGraph, spec: ModelSpec) -> ImageSettings:
    given = picture_input(graph, spec)
    preprocessing = given.preprocessing
    if preprocessing.resize == "crop" or preprocessing.crop_pct:
        raise UnknownTask("--preprocess crops, so the edges of a picture would have no class")
    if given.size is None and preprocessing.resize == "stretch":
        raise given.without_a_size()
    size = given.size or (_SHORTER_SIDE, _SHORTER_SIDE)
    image = replace(preprocessing, resize="stretch").for_size(*size)
    return replace(image, resize=given.size or _SHORTER_SIDE, planes=given.planes, fast=False)


class _Maps(Answers):
    def of_transformers(self, model: Any, processor: Any, picture: Any) -> Array:
        outputs = model(**processor(picture, return_tensors="pt"))
        if outputs.logits.shape[1] == 1:  # The library's argmax would give class 0 to every pixel.
            outputs.logits = outputs.logits * outputs.logits.new_tensor([0, 1])[:, None, None]
        (classes,) = processor.post_process_semantic_segmentation(outputs, [picture.size[::-1]])
        return np.asarray(classes)

    def differ(self, presented: Any, wanted: Array) -> str | None:
        kept = 0
        for each in presented:
            mask = np.asarray(Image.open(io.BytesIO(base64.b64decode(each["mask"]["b64"]))))
            kept += int(np.count_nonzero(wanted[mask > 0] == each["index"]))
        share = kept / wanted.size
        return None if share >= _MIN_SHARE_AS_THE_LIBRARY else f"only {share:.1%} of pixels have its class"
