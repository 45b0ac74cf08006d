"""Guards for runs in which OpenVINO would compute other numbers than the graph specifies.

OpenVINO's kernels compute float64 as float32, hold int64 as int32, do some integer arithmetic in float32,
saturate where ONNX wraps, and can turn a NaN into 0. Each function here gives tensors that are true in a run
for which that matters, or raises Unsuited for an operation that can never be trusted.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from openvino import opset13 as make

from haizen.runtime.engines.base import Unsuited
from haizen.runtime.engines.guards.tensors import (
    CONVERSIONS,
    is_float64,
    is_integer,
    is_wide,
    operands_of,
    origin_of,
)

LARGEST = 2**23  # float32 holds every integer up to twice this.
_LARGEST_SIZE = 2**30  # Arithmetic on shapes is done in int32.
_LARGE_FACTOR = _LARGEST_QUOTIENT = 1024
_ARITHMETIC = {
    "Abs": make.abs, "Add": make.add, "Multiply": make.multiply, "Negative": make.negative,
    "Subtract": make.subtract,
}  # fmt: skip
_DIVISIONS = ("Divide", "FloorMod", "Mod")
# These operations output only their operands, parts of them, or positions in a tensor, so they cannot
# overflow.
_KEEP_THE_RANGE = frozenset(
    """AdaptiveMaxPool BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Broadcast Bucketize Ceiling Clamp Concat
    CTCGreedyDecoderSeqLen Floor Gather GatherElements GatherND Identity Maximum MaxPool Minimum
    NonMaxSuppression NonZero OneHot Pad Range ReduceMax ReduceMin Relu Reshape Result ReverseSequence Roll
    ScatterNDUpdate ScatterUpdate Select Sign Slice Split Squeeze StridedSlice Tile TopK Transpose Unique
    Unsqueeze VariadicSplit""".split()  # noqa: SIM905
)
# A normalisation takes the square root of these operations' results, and a guard there would keep OpenVINO
# from fusing it.
_BEFORE_A_NORM = ("Add", "Clamp", "Maximum", "ReduceMean", "ReduceSum")


def inexact_values(operation: Any, extremes: list[tuple[float, float]]) -> Iterator[Any]:
    """Yields the guards for an operation that depends on the input's values.

    `extremes` holds the smallest and largest value of each integer constant that the operation reads.
    """
    kind, operands = operation.get_type_name(), operands_of(operation)
    is_real = operation.get_output_element_type(0).is_real()
    if any(map(is_float64, operands)) and kind != "Result" and not (kind in CONVERSIONS and is_real):
        raise Unsuited("it computes float64 as float32")
    for least, most in extremes:
        # A bound that lets every value through still does so once it is narrowed.
        size = max(
            0 if kind == "Maximum" else -least, 0 if kind in ("Minimum", "NonMaxSuppression") else most
        )
        if size > LARGEST:
            raise Unsuited(f"it computes integers in 32 bits, and the graph has one of {size:.3g}")
    if any(map(is_integer, operation.outputs())):
        yield from () if kind in _KEEP_THE_RANGE else _inexact_integers(operation)
    elif kind == "Range":
        raise Unsuited("it counts the steps of a range of floats in another way")
    elif kind in ("FloorMod", "Mod"):
        yield _outside(make.divide(*_as_floats(operands)), -_LARGEST_QUOTIENT, _LARGEST_QUOTIENT)
    elif kind == "Log" or (kind == "Sqrt" and origin_of(operands[0]).get_type_name() not in _BEFORE_A_NORM):
        yield _outside(_as_floats(operands)[0], 0, np.inf)


def inexact_sizes(operation: Any, extremes: list[tuple[float, float]]) -> Iterator[Any]:
    """Yields the guards for an operation that depends only on shapes.

    A transformer has hundreds of these, so only the ones that can go wrong are guarded.
    """
    if not is_wide(operation.output(0)):
        return
    kind, operands = operation.get_type_name(), operands_of(operation)
    largest = max((max(-least, most) for least, most in extremes), default=0)
    if kind == "Divide" and origin_of(operands[0]).get_type_name() in ("Add", "Subtract"):
        yield _outside(_as_floats(operands)[0], 0, _LARGEST_SIZE)
    elif kind in _ARITHMETIC and largest >= (_LARGE_FACTOR if kind == "Multiply" else LARGEST):
        yield _outside(_ARITHMETIC[kind](*_as_floats(operands)), -_LARGEST_SIZE, _LARGEST_SIZE)


def _inexact_integers(operation: Any) -> Iterator[Any]:
    kind, operands, result = operation.get_type_name(), operands_of(operation), operation.output(0)
    limits = np.iinfo(result.get_element_type().to_dtype()) if is_integer(result) else np.iinfo(np.int32)
    low, high = max(limits.min, -LARGEST), min(limits.max, LARGEST)
    if kind in CONVERSIONS:
        is_narrowed = is_integer(operands[0]) and (low, high) != (-LARGEST, LARGEST)
        if is_narrowed or operands[0].get_element_type().is_real():
            yield _outside(_as_floats(operands)[0], low, high)
    elif kind in _ARITHMETIC:
        yield _outside(_ARITHMETIC[kind](*_as_floats(operands)), low, high)
    elif kind in ("CumSum", "ReduceSum"):
        sizes = make.abs(make.reshape(_as_floats(operands)[0], [-1], False))
        yield _outside(make.reduce_sum(sizes, [0], True), 0, high)
    elif kind in _DIVISIONS and is_wide(result):  # Formats round a negative quotient in different ways.
        dividend, divisor = _as_floats(operands)
        yield from (_outside(dividend, 0, high), _outside(divisor, 1, high))
    else:
        raise Unsuited(f"it computes {kind} of integers in another type")


def _as_floats(tensors: list[Any]) -> list[Any]:
    return [make.convert(each, "f32") for each in tensors]


def _outside(floats: Any, low: float, high: float) -> Any:
    """Returns a tensor that is true where a value is outside the range, or is NaN."""
    within = make.greater_equal(floats, np.float32(low)), make.less_equal(floats, np.float32(high))
    return make.logical_not(make.logical_and(*within))
