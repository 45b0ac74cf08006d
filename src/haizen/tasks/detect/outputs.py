"""From a detector's outputs, in any layout, to its best candidates."""

import math

import numpy as np

from haizen.core.errors import ModelError
from haizen.core.tensors import Array, Tensors
from haizen.tasks.common.classes.scores import NOT_FINITE
from haizen.tasks.detect.boxes import Boxes, suppress
from haizen.tasks.detect.config import DetectConfig

_ROUNDING = 1e-2  # A narrow type may put a probability outside 0 to 1 by this much.
_YOLO_FIELDS = {"yolov5": 5, "yolov8": 4}  # The number of fields before the classes' scores.


def best_candidates(outputs: Tensors, config: DetectConfig, size: tuple[int, int], count: int) -> Boxes:
    """Returns the `count` best candidates, ignoring the threshold.

    Their corners are in pixels of the graph's input, whose width and height are `size`.
    """
    boxes, scores, classes = fields_of(outputs, config)
    scores = _probabilities(scores, config)
    if classes is None:
        if config.layout == "yolov5":
            scores = scores[:, 1:] * scores[:, :1]
        rows, classes, scores = _best_pairs(scores, config, count)
    else:
        if config.background == "first":
            scores = scores * (classes != 0)
        rows = _best(scores, count)
        classes, scores = _class_numbers(classes[rows], config), scores[rows]
    return Boxes(_corners(boxes[rows], config, size), np.minimum(scores, 1), classes)


def fields_of(outputs: Tensors, config: DetectConfig) -> tuple[Array, Array, Array | None]:
    """Boxes of [N, 4], with either scores of [N, C], or scores and classes of [N]."""
    name, layout = config.boxes_output, config.layout
    table = _table(outputs, name)
    if layout in _YOLO_FIELDS:
        table = table.T if layout == "yolov8" else table
        if table.shape[1] <= _YOLO_FIELDS[layout]:
            raise _misfit(
                outputs, name, "[1, 4 + classes, N]" if layout == "yolov8" else "[1, N, 5 + classes]"
            )
        return table[:, :4], table[:, 4:], None
    if table.shape[1] != (width := 6 if layout == "rows" else 4):
        raise _misfit(outputs, name, f"[1, N, {width}]")
    if layout == "rows":
        return table[:, :4], table[:, 4], table[:, 5]
    if layout == "lists":
        for each in (config.scores_output, config.classes_output):
            if outputs[each].size != len(table):
                raise _misfit(outputs, each, f"one number for each of the {len(table)} boxes")
        return table, outputs[config.scores_output].ravel(), outputs[config.classes_output].ravel()
    scores = _table(outputs, config.scores_output)
    if len(scores) != len(table):
        raise _misfit(outputs, config.scores_output, f"[1, {len(table)}, classes]")
    return table, scores, None


def _table(outputs: Tensors, name: str) -> Array:
    array = outputs[name]
    if array.ndim < 2 or math.prod(array.shape[:-2]) != 1:
        raise _misfit(outputs, name, "a table, with or without a batch of 1 before it")
    return array.reshape(array.shape[-2:])


def _misfit(outputs: Tensors, name: str, expected: str) -> ModelError:
    return ModelError(f"the output {name!r} is {list(outputs[name].shape)}; the layout needs {expected}")


def _probabilities(scores: Array, config: DetectConfig) -> Array:
    scores = scores.astype(np.float32, copy=False)
    if not scores.size:
        return scores
    low, high = float(scores.min()), float(scores.max())
    if not math.isfinite(low + high):
        raise ModelError(NOT_FINITE)
    if config.activation == "softmax":
        scores = np.exp(scores - scores.max(axis=1, keepdims=True))
        scores /= scores.sum(axis=1, keepdims=True)
    elif config.activation == "sigmoid":
        scores = np.exp(-np.logaddexp(0, -scores))
    # A list of scores may be padded with -1.
    elif high > 1 + _ROUNDING or low < (-1 if scores.ndim == 1 else 0) - _ROUNDING:
        raise ModelError(
            f"the scores run from {low:.3g} to {high:.3g}, so they are not probabilities; "
            "check `layout`, or set `activation`"
        )
    return scores


def _best_pairs(scores: Array, config: DetectConfig, count: int) -> tuple[Array, Array, Array]:
    """Returns the rows, classes and scores of the best pairs of a box and a class."""
    first = int(config.background == "first")
    scores = scores[:, first : -1 if config.background == "last" else None]
    width = scores.shape[1]
    if not width:
        raise ModelError("the model has one class, which is taken for the background; set `background: none`")
    # The best pairs all lie in the rows with the highest top scores, so only those rows are searched.
    rows = _best(scores[:, 0] if width == 1 else scores.max(axis=1), count)
    scores = scores[rows]
    if config.multi_label and width > 1:
        positions, classes = np.divmod(_best(scores.ravel(), count), width)
    else:
        positions, classes = np.arange(len(rows)), scores.argmax(axis=1)
    return rows[positions], classes + first, scores[positions, classes]


def _best(scores: Array, count: int) -> Array:
    """Returns the positions of the highest positive scores, best first. Ties always go to the earlier one."""
    least = np.partition(scores, -count)[-count] if count < len(scores) else 0
    positions = np.flatnonzero(scores >= least if least > 0 else scores > 0)
    return positions[np.argsort(-scores[positions], kind="stable")[:count]]


def _class_numbers(given: Array, config: DetectConfig) -> Array:
    if (odd := given[~((given >= 0) & (given == np.round(given)) & (given < 2**31))]).size:
        raise ModelError(f"the model gives {odd[0]:g} as a class, which is no class's number; check `layout`")
    if config.labels and given.size and given.max() >= len(config.labels):
        raise ModelError(
            f"the model gives class {given.max():g}, but `labels` ends at {len(config.labels) - 1}"
        )
    return given.astype(np.int64)


def _corners(boxes: Array, config: DetectConfig, size: tuple[int, int]) -> Array:
    boxes = boxes.astype(np.float32, copy=False)
    if not np.isfinite(boxes).all():
        raise ModelError("the model's boxes for this input are not finite numbers")
    if config.box_form == "centre":
        middle, reach = boxes[:, :2], boxes[:, 2:] / 2
        boxes = np.hstack([middle - reach, middle + reach])
    elif config.box_form == "corners-yx":
        boxes = boxes[:, [1, 0, 3, 2]]
    return boxes * np.array(size * 2, np.float32) if config.box_units == "fractions" else boxes


def chosen_boxes(numbers: Tensors, config: DetectConfig, least: float | None = None) -> Boxes:
    """Returns the candidates that score above the threshold and survive suppression."""
    boxes = Boxes(**numbers)
    above = int(np.count_nonzero(boxes.scores > (config.threshold if least is None else least)))
    return suppress(boxes.at(slice(min(above, config.candidates))), config.iou, config.per_class)
