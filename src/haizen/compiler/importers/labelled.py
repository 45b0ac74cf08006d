"""Make an image classifier of a graph whose files name its classes, but not how its photos are prepared."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import onnx
from onnx import numpy_helper

from haizen.compiler.importers.base import Imported, as_bare_tensors
from haizen.core.errors import BadInput, SetupError
from haizen.core.tensors import Shapes
from haizen.serialization.synset import read_synset
from haizen.tasks.classify_image.config import ClassifyImageConfig
from haizen.tasks.classify_image.preprocessing import CHOICES, NAMED, Preprocessing
from haizen.tasks.common.classes.config import Classes
from haizen.tasks.common.images.config import ImageSettings
from haizen.tasks.config_files import UnknownTask
from haizen.tasks.tensors.config import TensorsConfig

# Pixels from 0 to 255 average about 115, and normalised ones about 0.
_LEAST_MEAN_OF_RAW_PIXELS = 20


class Unsaid(SetupError):
    """Raised for a classifier when neither its files nor the flags say how its photos are prepared."""


def with_labels(
    imported: Imported, synset: Path | None, shapes: Sequence[Shapes], given: Preprocessing | None
) -> Imported:
    """Makes the graph an image classifier. Its classes come from `synset`, or else from the importer."""
    if not isinstance(imported.task, TensorsConfig):
        if given:
            raise SetupError("its config says how its inputs are prepared, so --preprocess does not apply")
        return imported
    classes = _classes_in(synset, imported.classes) if synset else imported.classes
    if classes is None:
        raise SetupError("--preprocess is for an image classifier, and no synset.txt names its classes")
    graph, origin = imported.graph.graph, synset.name if synset else "its config"
    try:
        height, width = _size(graph, shapes)
    except UnknownTask as reason:
        if given:
            raise SetupError(f"--preprocess does not apply, because {reason}") from None
        return replace(imported, notes=imported.notes + as_bare_tensors(reason))
    _check_the_count(graph, len(classes.labels), origin)

    preprocessing = given or (NAMED["0-255"] if _normalises_raw_pixels(graph) else None)
    missing = [f"--preprocess {CHOICES}"] * (preprocessing is None)
    missing += ["--input-shapes with the size that it was trained on"] * imported.is_shape_guessed
    if preprocessing is None or missing:
        raise Unsaid(
            f"{origin} makes it an image classifier, but no file says how its photos are prepared; "
            f"give {' and '.join(missing)}"
        )
    image = preprocessing.for_size(height, width)
    note = f"The classes are those of {origin}. {_described(image)}"
    note += " The model's first layer normalises them." * (given is None)
    # The importer's notes say why it could name no task, which no longer holds.
    notes = () if imported.classes else imported.notes
    return replace(imported, task=ClassifyImageConfig(image, classes), notes=(*notes, note))


def _classes_in(synset: Path, configured: Classes | None) -> Classes:
    """Reads the classes of a synset. That file holds only names, so a config's activation is kept."""
    try:
        return Classes(read_synset(synset.read_bytes()), (configured or Classes()).activation)
    except BadInput as error:
        raise SetupError(f"{synset.name}: {error}") from None


def _described(image: ImageSettings) -> str:
    mean, std = (", ".join(f"{value:g}" for value in each) for each in (image.mean, image.std))
    fitting = "cropped" if isinstance(image.resize, int) else "stretched"
    return (
        f"Photos are {fitting} to {image.crop[0]}x{image.crop[1]}, as {image.channels.upper()}, "
        f"less {mean} and over {std}."
    )


def _size(graph: onnx.GraphProto, shapes: Sequence[Shapes]) -> tuple[int, int]:
    weights = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in weights]
    declared = [axis.dim_value for axis in inputs[0].type.tensor_type.shape.dim] if inputs else []
    match (
        declared if not shapes or (declared and all(declared[1:])) else list(next(iter(shapes[0].values())))
    ):
        case [_, 3, height, width] if height and width and len(inputs) == len(graph.output) == 1:
            return height, width
    raise UnknownTask(
        "a classifier has one output, and one input of [N, 3, H, W] whose H and W the graph or "
        "--input-shapes gives"
    )


def _check_the_count(graph: onnx.GraphProto, count: int, origin: str) -> None:
    axes = graph.output[0].type.tensor_type.shape.dim
    if count and len(axes) == 2 and axes[1].dim_value not in (0, count):
        raise SetupError(f"{origin} has {count} labels, but the model has {axes[1].dim_value} classes")


def _normalises_raw_pixels(graph: onnx.GraphProto) -> bool:
    """Whether the graph starts with a batch norm whose means show that it takes raw RGB pixels.

    Models from MXNet's zoo and SageMaker's built-in classifier start that way. Photos hold more red than blue
    on average, so means in the other order may be those of BGR pixels.
    """
    first = next((node for node in graph.node if node.op_type not in ("Identity", "Constant")), None)
    if first is None or first.op_type != "BatchNormalization":
        return False
    means = [numpy_helper.to_array(each) for each in graph.initializer if each.name == first.input[3]]
    return any(each.mean() > _LEAST_MEAN_OF_RAW_PIXELS and each[0] >= each[-1] for each in means)
