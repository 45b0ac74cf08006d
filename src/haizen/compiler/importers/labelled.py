"""Make an image classifier of a graph whose files do not say how its photos are prepared."""

import math
from collections.abc import Sequence
from dataclasses import replace

import onnx
from msgspec import structs
from onnx import numpy_helper

from haizen.compiler.importers.base import Imported, as_bare_tensors
from haizen.compiler.importers.labels import NO_CLASSES, Labels
from haizen.core.errors import SetupError
from haizen.core.tensors import Shapes
from haizen.tasks.classify_image.config import ClassifyImageConfig
from haizen.tasks.common.classes.config import Classes
from haizen.tasks.common.images.one_picture import HAS_ITS_OWN_PREPROCESSING, example_of_input_shapes
from haizen.tasks.common.images.preprocessing import CHOICES, NAMED, Preprocessing
from haizen.tasks.config_files import UnknownTask
from haizen.tasks.tensors.config import TensorsConfig

# Pixels from 0 to 255 average about 115, and normalised ones about 0.
_LEAST_MEAN_OF_RAW_PIXELS = 20
_NO_CLASSIFIER = "a classifier has one output of [N, classes], and one input of [N, 3, H, W] or [N, H, W, 3]"


class Unsaid(SetupError):
    """Raised for a classifier when neither its files nor the flags say how its photos are prepared."""


def with_labels(
    imported: Imported,
    labels: Labels | None,
    shapes: Sequence[Shapes],
    given: Preprocessing | None,
    is_named: bool = False,
) -> Imported:
    """Makes a bare graph an image classifier. `is_named` says that --task asks for one."""
    if not isinstance(imported.task, TensorsConfig):
        if given:
            raise SetupError(HAS_ITS_OWN_PREPROCESSING)
        return replace(imported, labels=labels if labels and labels.kind != "synset" else None)
    if not (labels or imported.classes or is_named):
        raise SetupError(
            "--preprocess is for an image classifier, and no synset.txt names its classes, nor a labels.txt; "
            "give --labels FILE, or --task classify-image to have them numbered"
        )
    graph, kind = imported.graph.graph, labels and labels.kind
    try:
        name, planes, size = _picture_input(graph, shapes)
    except UnknownTask as reason:
        if given:
            raise SetupError(f"--preprocess does not apply, because {reason}") from None
        if kind == "flag" and not is_named:
            cause = imported.why_no_task or reason
            raise SetupError(
                f"{NO_CLASSES}, and it is none, because {cause}; --task can say what it is"
            ) from None
        return replace(imported, notes=imported.notes + as_bare_tensors(reason) * (kind == "synset"))
    # Only Neo's own layout makes a synset.txt demand --preprocess.
    is_only_beside = kind == "beside" or (kind == "synset" and not (planes and all(size)))
    if labels and is_only_beside and not given and not is_named:
        # Nothing says how photos are prepared, and the model's clients may already send it tensors.
        hint = f"With --preprocess {CHOICES}, it classifies photos by the names in {labels.origin}."
        return replace(imported, notes=(*imported.notes, hint))

    classes, named = _classes(graph, labels, imported.classes)
    preprocessing = given or (NAMED["0-255"] if _normalises_raw_pixels(graph) else None)
    missing = [f"--preprocess {CHOICES}"] * (preprocessing is None)
    if imported.is_shape_guessed or not all(size):
        example = example_of_input_shapes(name, planes)
        missing.append(f"--input-shapes with the size that it was trained on, as in {example}")
    if preprocessing is None or missing:
        cause = labels.origin if labels else "its config" if imported.classes else "--task"
        raise Unsaid(
            f"{cause} makes it an image classifier, but no file says how its photos are prepared; "
            f"give {' and '.join(missing)}"
        )
    image = structs.replace(preprocessing.for_size(*size), planes=planes)
    note = f"{named} {image.described()}" + " The model's first layer normalises them." * (given is None)
    # The importer's notes say why it could name no task, which no longer holds.
    notes = () if imported.classes else imported.notes
    return replace(imported, task=ClassifyImageConfig(image, classes), notes=(*notes, note))


def _classes(
    graph: onnx.GraphProto, labels: Labels | None, configured: Classes | None
) -> tuple[Classes, str]:
    """Returns the classes and a note. A file holds only names, so a config's activation is kept."""
    names = configured.labels if configured else ()
    origin = "its config"
    note = "The classes are those of its config." if names else "The classes are numbered."
    if labels:
        chosen, note = labels.over(names)
        names, origin = chosen, origin if chosen == names else labels.origin
    sizes = _declared(graph.output[0])[1:]
    count = math.prod(sizes) if sizes else 0
    # If the graph does not declare its count, the task checks it on the first answer.
    if names and count not in (0, len(names)):
        raise SetupError(f"{origin} has {len(names)} labels, but the model has {count} classes")
    # The softmax of a single score is always 1.
    usual = Classes(activation="sigmoid" if (count or len(names)) == 1 else "softmax")
    return Classes(names, (configured or usual).activation), note


def _declared(value: onnx.ValueInfoProto) -> list[int]:
    """Returns a shape with 0 for each free axis, which some exporters write as -1."""
    return [max(axis.dim_value, 0) for axis in value.type.tensor_type.shape.dim]


def _picture_input(graph: onnx.GraphProto, shapes: Sequence[Shapes]) -> tuple[str, bool, tuple[int, int]]:
    """Returns the input's name, whether it is [N, 3, H, W], and its height and width, or 0 where free."""
    weights = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in weights]
    if (
        len(inputs) != 1
        or len(graph.output) != 1
        or sum(size > 1 for size in _declared(graph.output[0])[1:]) > 1
    ):
        raise UnknownTask(_NO_CLASSIFIER)
    declared = _declared(inputs[0])
    is_fixed = declared and all(declared[1:])
    match declared if is_fixed or not shapes else list(next(iter(shapes[0].values()))):
        case [_, 3, height, width]:
            return inputs[0].name, True, (height, width)
        case [_, height, width, 3]:
            return inputs[0].name, False, (height, width)
        case [_, 0, height, width]:
            return inputs[0].name, True, (height, width)
    raise UnknownTask(_NO_CLASSIFIER)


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
