"""Find out what a segmenter's graph gives, by running it and from its structure."""

import math

import numpy as np
from msgspec.structs import replace

from haizen.core.tensors import Array
from haizen.tasks.common.images.one_picture import outputs_for_noise
from haizen.tasks.common.value_ranges import range_of
from haizen.tasks.compiling import SavedGraph
from haizen.tasks.config_files import UnknownTask
from haizen.tasks.segment.class_map import scores_in
from haizen.tasks.segment.config import SegmentConfig

BACKGROUND = "background"
_MAX_CLASSES = 2**16  # A PNG's pixel holds no more.
_ROUNDING = 5e-3


def with_its_output(config: SegmentConfig, graph: SavedGraph) -> SegmentConfig:
    """Returns the config with the output to read, its classes, and any threshold."""
    height, width = config.image.crop
    # A graph that must keep each picture's proportions is tried at an odd width, which not all take.
    size = (height, width if config.input_shape else width * 4 // 3 | 1)
    outputs = outputs_for_noise(graph, config.image, size)
    name = next((name for name in ("logits", "out") if name in outputs), next(iter(outputs)))
    output = outputs[name]
    given = f"its output {name!r} is {output.dtype} {list(output.shape)}"
    if output.dtype.kind != "f" or output.ndim not in (3, 4):
        raise UnknownTask(f"{given}, and not each class's scores for each pixel, before any argmax")
    scores = scores_in(output, config.image.planes)
    if not _covers(scores, size) or scores.shape[2] > _MAX_CLASSES:
        raise UnknownTask(f"{given}, which is no map of a picture of {size[1]}x{size[0]}")

    count, labels, bounds = scores.shape[2], config.labels, range_of(graph.model, name)
    if count == 1:
        labels = labels or ("1",)
        named = labels if len(labels) == 2 else (BACKGROUND if labels != ("1",) else "0", *labels)
        config = replace(config, labels=named, threshold=_threshold(name, scores, *bounds))
        count = 2
    elif bounds[0] >= 0 and bounds[1] <= 1 and np.abs(scores.sum(axis=2) - 1).max() > _ROUNDING:
        raise UnknownTask(f"{given} with a sigmoid on each channel, so a pixel may have several classes")
    if config.labels and len(config.labels) != count:
        raise UnknownTask(f"its config has {len(config.labels)} labels, but {given}")
    return replace(config, output=name, labels=config.labels or tuple(map(str, range(count))))


def _covers(scores: Array, size: tuple[int, int]) -> bool:
    """Whether the scores have the picture's proportions, give or take one of their rows or columns."""
    rows, columns, _ = scores.shape
    return bool(min(rows, columns) > 1 and abs(rows * size[1] - columns * size[0]) <= max(size))


def _threshold(name: str, scores: Array, low: float, high: float) -> float:
    """Returns the value of a lone channel at which its probability is a half."""
    if low >= 0 and high <= 1:
        return 0.5
    if (low, high) == (-math.inf, math.inf) and (name == "logits" or scores.min() < 0 or scores.max() > 1):
        return 0
    raise UnknownTask(
        "its one channel is not seen to hold either logits or probabilities; export it with its sigmoid last"
    )
