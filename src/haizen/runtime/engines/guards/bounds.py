"""Guards for inputs that OpenVINO would answer although the graph refuses them.

OpenVINO's kernels give zeros for an index beyond its table, multiply a row by weights of another width, and
give an empty result for an image that is smaller than a kernel. The guards here are boolean tensors that are
true in such a run.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from openvino import opset13 as make

from haizen.runtime.engines.base import Unsuited
from haizen.runtime.engines.guards.tensors import origin_of, static_size

# For each kind of operation, the position of the operand that holds its axis.
_AXIS_OPERANDS = {"Gather": 2, "ScatterElementsUpdate": 3, "ScatterUpdate": 3}


def axes_looked_up(operation: Any) -> list[int]:
    """Returns the axes of the operation's first operand that its second operand indexes."""
    kind = operation.get_type_name()
    if kind == "GatherElements":
        return [operation.get_attributes()["axis"]]
    if kind in _AXIS_OPERANDS:
        if (axis := origin_of(operation.input_value(_AXIS_OPERANDS[kind]))).get_type_name() == "Constant":
            return [int(axis.data.item())]
    elif kind not in ("GatherND", "ScatterNDUpdate"):
        return []
    elif (count := static_size(operation.input_value(1), -1)) is not None:
        return [operation.get_attributes().get("batch_dims", 0) + axis for axis in range(count)]
    raise Unsuited(f"it would not check the indices of {kind}")


def beyond_the_table(operation: Any, axes: list[int], may_be_negative: bool) -> Iterator[Any]:
    table, indices = operation.input_value(0), operation.input_value(1)
    fixed, size = origin_of(indices), static_size(table, axes[0]) if len(axes) == 1 else None
    if (
        fixed.get_type_name() == "Constant"
        and size
        and (-size <= fixed.data).all()
        and (fixed.data < size).all()
    ):
        return
    sizes, indices = _sizes(table, axes), make.convert(indices, "i64")
    lowest = make.negative(sizes) if may_be_negative else np.int64(0)
    yield make.logical_or(make.less(indices, lowest), make.greater_equal(indices, sizes))


def unfit_for_its_weights(operation: Any) -> Iterator[Any]:
    """Yields guards that are true when the first operand's shape does not fit the weights.

    The operation must depend on the input's values, and its second operand must not.
    """
    kind, (given, weights, *_) = operation.get_type_name(), operation.input_values()
    if kind not in ("Convolution", "Einsum", "GroupConvolution", "MatMul"):
        return
    settings = operation.get_attributes()
    if kind == "MatMul" and len(weights.get_partial_shape()) > 1:
        pairs = [(-2 if settings["transpose_a"] else -1, -1 if settings["transpose_b"] else -2)]
    elif kind == "Einsum":
        one, other = (term.split("...")[-1] for term in settings["equation"].split("->")[0].split(",")[:2])
        pairs = [(one.index(each) - len(one), other.index(each) - len(other)) for each in {*one} & {*other}]
    else:
        pairs = []
    for axis, theirs in pairs:
        if static_size(given, axis) is None and (size := static_size(weights, theirs)):
            yield make.not_equal(_sizes(given, [axis]), np.int64(size))
    if kind.endswith("Convolution") and not settings["auto_pad"].startswith("same"):
        axes = range(-len(settings["dilations"]), 0)
        kernel = np.array([static_size(weights, axis) or 1 for axis in axes])
        least = (kernel - 1) * settings["dilations"] + 1 - settings["pads_begin"] - settings["pads_end"]
        if any(least[axis] > 1 and static_size(given, axis) is None for axis in axes):
            yield make.less(_sizes(given, list(axes)), least.astype(np.int64))


def _sizes(tensor: Any, axes: list[int]) -> Any:
    return make.gather(make.shape_of(tensor), np.array(axes), 0)
