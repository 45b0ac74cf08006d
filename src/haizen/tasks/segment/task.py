"""A picture in, and the class of each of its pixels out."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from haizen.core.errors import BadInput, ModelError
from haizen.core.predictor import Signature
from haizen.core.task_schema import (
    BOOLEAN,
    COUNT_OUTPUT,
    ENCODED_FILE,
    INTEGER,
    NUMBER,
    STRING,
    ModelFacts,
    RequestParameter,
    TaskSchema,
    array_of,
    object_of,
    strings,
)
from haizen.core.tensors import Tensors, TensorSpec
from haizen.modalities.image.decode import ImageData, ImageFile
from haizen.modalities.values import Picture
from haizen.tasks.base import Prepared, Task
from haizen.tasks.common.classes.scores import NOT_FINITE
from haizen.tasks.common.features import Features, of_pixels
from haizen.tasks.common.images.config import PIXELS_INPUT
from haizen.tasks.common.images.image_fit import resize_image, upright_size
from haizen.tasks.common.parameters import is_on
from haizen.tasks.compiling import TaskCompiler
from haizen.tasks.segment.class_map import class_map, scores_in
from haizen.tasks.segment.comparator import MIN_KEPT, MIN_KEPT_OF_OBJECTS, MapComparator, are_alike
from haizen.tasks.segment.config import SegmentConfig
from haizen.tasks.segment.masks import as_png, segments_of

# A longer picture is squeezed to this many times its shorter side, which bounds the graph's time and memory.
_MAX_PROPORTION = 4

_SEGMENT = object_of(
    label=STRING,
    index=INTEGER,
    share=NUMBER | {"description": "The share of the picture's pixels that are of this class"},
    mask=ENCODED_FILE | {"description": "A PNG of the upright picture's size, with 255 on this class"},
)
_SCHEMA = TaskSchema(
    array_of(_SEGMENT),
    (
        strings("label", 2),
        TensorSpec("index", "int64", (None, None)),
        TensorSpec("share", "float32", (None, None)),
        strings("mask", 2),
        COUNT_OUTPUT,
    ),
    (RequestParameter("draw", "Answer one PNG that holds each pixel's class index", BOOLEAN),),
    picture="on request",
    picture_holds_indices=True,
)


class Segment(Task[SegmentConfig]):
    """Semantic segmentation. `read` gives "scores" of [h, w, classes], at the graph's own size."""

    config_type = SegmentConfig
    signature = Signature("segment", "image", "segments", schema=_SCHEMA)
    is_slow_to_prepare = True
    comparator = MapComparator()
    agreement = (
        f"the same class on {MIN_KEPT:.0%} of pixels, "
        f"and on {MIN_KEPT_OF_OBJECTS:.0%} of those outside the commonest class"
    )

    def __init__(self, config: SegmentConfig, graph: Signature, folder: Path) -> None:
        super().__init__(config, graph, folder)
        self.facts = ModelFacts(labels=config.labels)

    @staticmethod
    def compiler() -> TaskCompiler[Any]:
        from haizen.tasks.segment.compiling import SegmentCompiler

        return SegmentCompiler()

    def prepare(
        self, instance: ImageData, parameters: Mapping[str, Any], notices: dict[str, str]
    ) -> Prepared:
        if is_on(parameters, "draw") and (form := str(parameters.get("format") or "png")).lower() != "png":
            raise BadInput(f"class indices are sent only as png, which keeps them exact; got {form[:24]!r}")
        file, image = ImageFile(instance), self.config.image
        own, (height, width) = upright_size(file), image.crop
        if isinstance(image.resize, int):
            wanted = [int(image.resize * side / min(own)) for side in own]
            width, height = (min(side, image.resize * _MAX_PROPORTION) for side in wanted)
            if [width, height] != wanted:
                notices["resized"] = f"{width}x{height}"
        pixels = resize_image(file, (width, height), image.resample, image.fast, antialias=True)
        return Prepared({PIXELS_INPUT: pixels[None]}, own)

    def read(self, feeds: Tensors, outputs: Tensors) -> Tensors:
        config = self.config
        scores = scores_in(outputs[config.output], config.image.planes)
        if config.threshold is not None:
            scores = np.concatenate([np.full_like(scores, config.threshold), scores], axis=2)
        if scores.shape[2] != len(config.labels):
            raise ModelError(f"the model gives {scores.shape[2]} classes but has {len(config.labels)} labels")
        return {"scores": scores}

    def present(
        self, numbers: Tensors, parameters: Mapping[str, Any], size: tuple[int, int]
    ) -> list[dict[str, Any]] | Picture:
        scores = numbers["scores"]
        if not (math.isfinite(scores.min()) and math.isfinite(scores.max())):
            raise ModelError(NOT_FINITE)
        classes = class_map(scores, *size)
        if is_on(parameters, "draw"):
            return Picture(as_png(classes), "image/png")
        return segments_of(classes, self.config.labels)

    def agrees(self, numbers: Tensors, reference: Tensors) -> bool:
        found, expected = map(self.comparator.kept, (numbers, reference))
        return bool(np.isfinite(found["scores"]).all()) and are_alike(found["classes"], expected["classes"])

    def input_features(self, feeds: Tensors) -> Features:
        return of_pixels(feeds[PIXELS_INPUT][0])

    def prediction_features(self, numbers: Tensors) -> Features:
        classes = self.comparator.kept(numbers)["classes"]
        counts = np.bincount(classes.ravel())
        return {
            "class": int(counts.argmax()),
            "share": float(counts.max() / classes.size),
            "classes": float(np.count_nonzero(counts)),
            "borders": float(np.count_nonzero(classes[:, 1:] != classes[:, :-1]) / classes.size),
        }
