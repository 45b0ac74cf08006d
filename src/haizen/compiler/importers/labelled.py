"""A graph that comes with a synset.txt is an image classifier. No file says how its photos are prepared."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import onnx
from onnx import numpy_helper

from haizen.codecs.synset import read_synset
from haizen.compiler.importers.base import Imported, UnknownTask, as_bare_tensors
from haizen.core.errors import BadInput, SetupError
from haizen.core.tensors import Shapes
from haizen.tasks.config import Classes, ClassifyImageConfig, ImageSettings, TensorsConfig

_IMAGENET_MEAN, _IMAGENET_STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)
_CROP_SHARE = 0.875
_ONLY_MOVE_NUMBERS = (
    "Identity",
    "Flatten",
    "Reshape",
    "Squeeze",
    "Unsqueeze",
    "Transpose",
    "Cast",
    "Dropout",
)
# Pixels from 0 to 255 average about 115, and normalised ones about 0.
_LEAST_MEAN_OF_RAW_PIXELS = 20


def with_labels(
    imported: Imported, synset: Path, shapes: Sequence[Shapes], pixel_range: tuple[float, float] | None
) -> Imported:
    if not isinstance(imported.task, TensorsConfig):
        if pixel_range:
            raise SetupError("--pixel-range does not apply, since its config says how photos are prepared")
        return imported
    try:
        labels = read_synset(synset.read_bytes())
    except BadInput as error:
        raise SetupError(f"{synset.name}: {error}") from None
    graph = imported.graph.graph
    try:
        height, width = _size(graph, shapes)
    except UnknownTask as reason:
        if pixel_range:
            raise SetupError(f"--pixel-range does not apply, because {reason}") from None
        return replace(imported, notes=imported.notes + as_bare_tensors(reason))
    _check_the_count(imported, len(labels), synset.name)

    if pixel_range:
        black, white = pixel_range
        if black == white:
            raise SetupError("--pixel-range needs two different values")
        std = (255 / (white - black),) * 3
        mean, how = (-black * std[0],) * 3, f"scaled from {black:g} to {white:g}"
    elif _normalises_raw_pixels(graph):
        mean, std, how = (
            (0.0,) * 3,
            (1.0,) * 3,
            "left from 0 to 255, since the model's first layer normalises them",
        )
    else:
        mean, std = _IMAGENET_MEAN, _IMAGENET_STD
        how = "normalised by ImageNet's mean and deviation. That is an ASSUMPTION; --pixel-range sets another"
    resize = int(height / _CROP_SHARE) if height == width else (height, width)
    classes = Classes(labels, "none" if _last_arithmetic(graph) in ("Softmax", "Sigmoid") else "softmax")
    note = f"{synset.name} names the classes. Photos are cropped to {height}x{width}, as RGB, and {how}."
    task = ClassifyImageConfig(ImageSettings(resize, (height, width), "bilinear", mean, std), classes)
    return replace(imported, task=task, notes=(*imported.notes, note))


def _size(graph: onnx.GraphProto, shapes: Sequence[Shapes]) -> tuple[int, int]:
    weights = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in weights]
    declared = [axis.dim_value for axis in inputs[0].type.tensor_type.shape.dim] if inputs else []
    match declared if not shapes or all(declared[1:]) else list(next(iter(shapes[0].values()))):
        case [_, 3, height, width] if height and width and len(inputs) == len(graph.output) == 1:
            return height, width
    raise UnknownTask("a classifier takes one input of [N, 3, H, W] with H and W known, and has one output")


def _last_arithmetic(graph: onnx.GraphProto) -> str:
    makers, name = {output: node for node in graph.node for output in node.output}, graph.output[0].name
    while name in makers and makers[name].op_type in _ONLY_MOVE_NUMBERS:
        name = makers[name].input[0]
    return makers[name].op_type if name in makers else ""


def _check_the_count(imported: Imported, count: int, origin: str) -> None:
    axes = imported.graph.graph.output[0].type.tensor_type.shape.dim
    if len(axes) == 2 and axes[1].dim_value not in (0, count):
        raise SetupError(f"{origin} has {count} labels, but the model has {axes[1].dim_value} classes")


def _normalises_raw_pixels(graph: onnx.GraphProto) -> bool:
    """MXNet's zoo and SageMaker's built-in classifier start with a batch norm, which knows their input."""
    first = next(node for node in graph.node if node.op_type not in ("Identity", "Constant"))
    means = [
        each
        for each in graph.initializer
        if first.op_type == "BatchNormalization" and each.name == first.input[3]
    ]
    return any(numpy_helper.to_array(each).mean() > _LEAST_MEAN_OF_RAW_PIXELS for each in means)
