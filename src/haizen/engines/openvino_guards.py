"""Keep OpenVINO from answering where its CPU kernels would differ from the graph, and say nothing.

They compute float64 as float32, hold int64 as int32, do some integer arithmetic in float32, and give zeros
for an index beyond its table. A graph that computes in float64 is refused. For integers, the graph gets one
more output, which is true if a run left the range in which those kernels are exact.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from haizen.core.tensors import Tensors
from haizen.engines.base import Unsuited

_LARGEST = 2**23  # float32 holds every integer up to twice this.
_CONVERSIONS = ("Convert", "ConvertLike")
_KEEP_THEIR_VALUES = (*_CONVERSIONS, "Broadcast", "Identity", "Reshape", "Squeeze", "Unsqueeze")
_CONTROL_FLOW = ("If", "Loop", "TensorIterator")
_ARITHMETIC = {"Add": "add", "Subtract": "subtract", "Multiply": "multiply"}
# Their integers are operands, parts of operands, or positions in a tensor.
_KEEP_THE_RANGE = frozenset(
    """Abs AdaptiveMaxPool BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Broadcast Bucketize Ceiling Clamp Concat
    CTCGreedyDecoderSeqLen Floor Gather GatherElements GatherND Identity Maximum MaxPool Minimum Negative
    NonMaxSuppression NonZero OneHot Pad Range ReduceMax ReduceMin Relu Reshape Result ReverseSequence Roll
    ScatterNDUpdate ScatterUpdate Select Sign Slice Split Squeeze StridedSlice Tile TopK Transpose Unique
    Unsqueeze VariadicSplit""".split()  # noqa: SIM905
)
# The operand that holds each one's axis.
_AXIS_OPERANDS = {"Gather": 2, "ScatterElementsUpdate": 3, "ScatterUpdate": 3}


class Guards:
    def __init__(self, model: Any) -> None:
        """Adds to `model`. Raises Unsuited if no run of it could be trusted."""
        from openvino import opset13

        self._make = opset13
        self._ranges: dict[str, tuple[int, int]] = {}  # Of the inputs, under each of their names.
        of_the_values: set[str] = set()
        of_the_shapes: set[str] = set()
        faults: list[Any] = []
        for operation in model.get_ordered_ops():
            kind, operands = operation.get_type_name(), _operands(operation)
            sources = {each.get_node().get_name() for each in operands}
            if kind in _CONTROL_FLOW:
                raise Unsuited("it would run the graph's loops and branches with no check of their integers")
            if kind == "Parameter":
                of_the_values.add(operation.get_name())
                if _is_wide(operation.output(0)):
                    self._ranges |= dict.fromkeys(operation.output(0).get_names(), (-_LARGEST, _LARGEST))
            elif kind != "ShapeOf" and sources & of_the_values:
                of_the_values.add(operation.get_name())
                _check_types(operation)
                faults += self._inexact(operation)
                if operands[1:] and operands[1].get_node().get_name() in of_the_values:
                    faults += self._beyond_the_table(operation)
            elif kind == "ShapeOf" or sources & of_the_shapes:
                of_the_shapes.add(operation.get_name())
                # Such as the embeddings of the positions in a text.
                if kind == "Gather" and operation.get_output_element_type(0).is_real():
                    faults += self._beyond_the_table(operation)
        self.has_an_output = bool(faults)
        if faults:
            flat = opset13.concat([opset13.reshape(each, [-1], False) for each in faults], 0)
            model.add_results([opset13.result(opset13.reduce_logical_or(flat, [0], True))])

    def check(self, feeds: Tensors) -> None:
        for name, array in feeds.items() if self._ranges else ():
            if (known := self._ranges.get(name)) and array.size:
                low, high = known
                if array.min() < low or array.max() > high:
                    raise Unsuited(f"{name!r} has a value outside {low} to {high}")

    def _inexact(self, operation: Any) -> Iterator[Any]:
        """Tensors that are true where the operation's integers may be wrong."""
        make, kind, operands = self._make, operation.get_type_name(), _operands(operation)
        types = [each.get_element_type() for each in operation.outputs() if _is_integer(each)]
        if not types or kind in _KEEP_THE_RANGE:
            return
        limits = np.iinfo(types[0].to_dtype())
        low, high = max(limits.min, -_LARGEST), min(limits.max, _LARGEST)
        floats = [make.convert(each, "f32") for each in operands]
        if kind in _CONVERSIONS:
            source = operands[0].get_element_type()
            if source.is_real() or (_is_integer(operands[0]) and (low, high) != (-_LARGEST, _LARGEST)):
                yield self._outside(floats[0], low, high)
        elif kind in _ARITHMETIC:
            yield self._outside(getattr(make, _ARITHMETIC[kind])(*floats), low, high)
        elif kind in ("CumSum", "ReduceSum"):
            sizes = make.abs(make.reshape(floats[0], [-1], False))
            yield self._outside(make.reduce_sum(sizes, [0], True), 0, high)
        elif kind in ("Divide", "FloorMod", "Mod"):  # Formats round a negative quotient in different ways.
            yield from (self._outside(floats[0], 0, high), self._outside(floats[1], 1, high))
        else:
            raise Unsuited(f"it computes {kind} of integers in a narrower type")

    def _outside(self, floats: Any, low: int, high: int) -> Any:
        """True for NaN too."""
        make = self._make
        within = make.greater_equal(floats, np.float32(low)), make.less_equal(floats, np.float32(high))
        return make.logical_not(make.logical_and(*within))

    def _beyond_the_table(self, operation: Any) -> Iterator[Any]:
        make, kind, (table, indices, *_) = self._make, operation.get_type_name(), operation.input_values()
        if kind in _AXIS_OPERANDS:
            axes = operation.input_value(_AXIS_OPERANDS[kind])
        elif kind == "GatherElements":
            axes = make.constant([operation.get_attributes()["axis"]]).output(0)
        elif kind in ("GatherND", "ScatterNDUpdate"):
            first, count = operation.get_attributes().get("batch_dims", 0), indices.get_partial_shape()[-1]
            axes = make.constant(np.arange(count.get_length()) + first).output(0)
        else:
            return
        given, axis = _origin(indices), _origin(axes)
        names = (
            given.output(0).get_names() & self._ranges.keys() if given.get_type_name() == "Parameter" else ()
        )
        if names and axis.get_type_name() == "Constant" and axis.data.size == 1:
            shape = table.get_partial_shape()
            # A table of token embeddings is checked before the run, which costs less than more operators.
            if shape.rank.is_static and (size := shape[int(axis.data.item())]).is_static:
                self._ranges |= {
                    name: (0, min(self._ranges[name][1], size.get_length() - 1)) for name in names
                }
                return
        sizes, indices = make.gather(make.shape_of(table), axes, 0), make.convert(indices, "i64")
        yield make.logical_or(make.less(indices, np.int64(0)), make.greater_equal(indices, sizes))


def _check_types(operation: Any) -> None:
    kind, result = operation.get_type_name(), operation.get_output_element_type(0)
    for operand in _operands(operation)[: 1 if kind in ("Slice", "StridedSlice") else None]:
        only_rounds = kind == "Result" or (kind in _CONVERSIONS and result.is_real())
        if operand.get_element_type().get_type_name() == "f64" and not only_rounds:
            raise Unsuited("it computes float64 as float32")
        origin = _origin(operand)
        is_a_number = _is_wide(operand) and origin.get_type_name() == "Constant"
        if is_a_number and (size := np.abs(origin.data.astype(np.float64)).max(initial=0)) > _LARGEST:
            raise Unsuited(f"it computes integers in 32 bits, and the graph has one of {size:.3g}")


def _operands(operation: Any) -> list[Any]:
    """ConvertLike reads only the type of its second one."""
    return list(operation.input_values())[: 1 if operation.get_type_name() == "ConvertLike" else None]


def _origin(tensor: Any) -> Any:
    """The operation that made a tensor's values."""
    operation = tensor.get_node()
    while operation.get_type_name() in _KEEP_THEIR_VALUES:
        operation = operation.input_value(0).get_node()
    return operation


def _is_integer(tensor: Any) -> bool:
    return str(tensor.get_element_type().get_type_name()).rstrip("0123456789") in ("i", "u")


def _is_wide(tensor: Any) -> bool:
    return _is_integer(tensor) and bool(tensor.get_element_type().bitwidth >= 32)
