"""The range that a graph's output cannot leave, whatever its input, found by interval arithmetic."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence

import onnx
from onnx import helper, inliner, numpy_helper

Range = tuple[float, float]
UNBOUNDED: Range = (-math.inf, math.inf)
_UNIT: Range = (0, 1)
# A constant with more elements is a weight, which `save_graph` moves to its own file.
_LARGEST_CONSTANT = 256

_FIXED: dict[str, Range] = {
    "Sigmoid": _UNIT,
    "HardSigmoid": _UNIT,
    "Softmax": _UNIT,
    "Hardmax": _UNIT,
    "QLinearSigmoid": _UNIT,
    "QLinearSoftmax": _UNIT,
    "LogSoftmax": (-math.inf, 0),
    "Softplus": (0, math.inf),
    "Tanh": (-1, 1),
}
# The results of these operators stay within the range of their first input.
_WITHIN_THE_FIRST = frozenset((
    "Identity", "Dropout", "Cast", "CastLike", "QuantizeLinear", "DequantizeLinear", "Flatten", "Reshape",
    "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile", "Gather", "GatherElements", "GatherND", "Slice",
    "Split", "DepthToSpace", "ReduceMean", "ReduceMax", "ReduceMin", "GlobalAveragePool", "GlobalMaxPool",
    "MaxPool",
))  # fmt: skip


def range_of(model: onnx.ModelProto, output: str) -> Range:
    """Returns the range of a graph's output. An unknown operator is unbounded, so it is never too narrow."""
    graph = (inliner.inline_local_functions(model) if model.functions else model).graph
    ranges: dict[str, Range] = {}
    makers: dict[str, onnx.NodeProto] = {}
    for node in _nodes_of(graph, ranges):
        given = [ranges.get(name, UNBOUNDED) for name in node.input]
        if node.op_type == "If":
            branches = [attribute.g.output for attribute in node.attribute]
            for name, *values in zip(node.output, *branches, strict=True):
                ranges[name] = _union([ranges.get(value.name, UNBOUNDED) for value in values])
            continue
        found = _UNIT if _is_a_share(node, makers, ranges) else _result(node, given)
        ranges.update(dict.fromkeys(node.output if node.op_type == "Split" else node.output[:1], found))
        makers.update(dict.fromkeys(node.output, node))
    return ranges.get(output, UNBOUNDED)


def _nodes_of(graph: onnx.GraphProto, ranges: dict[str, Range]) -> Iterator[onnx.NodeProto]:
    """Yields the nodes in running order, each If after its branches, and adds the constants to `ranges`."""
    ranges.update({tensor.name: _of_a_constant(tensor) for tensor in graph.initializer})
    for node in graph.node:
        for branch in node.attribute if node.op_type == "If" else ():
            yield from _nodes_of(branch.g, ranges)
        yield node


def _of_a_constant(tensor: onnx.TensorProto) -> Range:
    is_here = tensor.data_location != onnx.TensorProto.EXTERNAL
    if not is_here or not 0 < math.prod(tensor.dims) <= _LARGEST_CONSTANT:
        return UNBOUNDED
    values = numpy_helper.to_array(tensor)
    return (float(values.min()), float(values.max())) if values.dtype.kind in "iuf" else UNBOUNDED


def _is_a_share(node: onnx.NodeProto, makers: dict[str, onnx.NodeProto], ranges: dict[str, Range]) -> bool:
    """Whether it divides a value by a sum that includes it, as a written-out softmax or sigmoid does."""
    if node.op_type != "Div" or (total := makers.get(node.input[1])) is None:
        return False
    if total.op_type not in ("ReduceSum", "Add"):
        return False
    terms = total.input[:1] if total.op_type == "ReduceSum" else total.input
    return node.input[0] in terms and all(ranges.get(term, UNBOUNDED)[0] >= 0 for term in terms)


def _result(node: onnx.NodeProto, given: Sequence[Range]) -> Range:
    kind = node.op_type
    if kind == "Constant":
        value = helper.get_attribute_value(node.attribute[0])
        if isinstance(value, int | float):
            return value, value
        return _of_a_constant(value) if isinstance(value, onnx.TensorProto) else UNBOUNDED
    if kind == "Clip":
        return _clipped(node, given)
    # These occur in a graph that ONNX Runtime has optimised and saved.
    if kind in ("FusedGemm", "FusedConv"):
        named = next((each.s.decode() for each in node.attribute if each.name == "activation"), "")
        return _FIXED.get(named, UNBOUNDED)
    if kind in _WITHIN_THE_FIRST:
        return given[0]
    return _ARITHMETIC[kind](given) if kind in _ARITHMETIC else _FIXED.get(kind, UNBOUNDED)


def _clipped(node: onnx.NodeProto, given: Sequence[Range]) -> Range:
    """Returns the range of a Clip. Its limits are inputs, or attributes before opset 11."""
    attributes = {each.name: each.f for each in node.attribute}
    values, least, most = (*given, UNBOUNDED, UNBOUNDED)[:3]
    low, high = attributes.get("min", least[0]), attributes.get("max", most[1])
    return min(max(values[0], low), high), max(min(values[1], high), low)


def _union(ranges: Sequence[Range]) -> Range:
    return min(low for low, _ in ranges), max(high for _, high in ranges)


def _sum(ranges: Sequence[Range]) -> Range:
    return sum(low for low, _ in ranges), sum(high for _, high in ranges)


def _negated(values: Range) -> Range:
    return -values[1], -values[0]


def _product(first: Range, second: Range) -> Range:
    corners = [a * b if a and b else 0 for a in first for b in second]  # Zero times infinity is zero here.
    return min(corners), max(corners)


def _reciprocal(values: Range) -> Range:
    return (1 / values[1], 1 / values[0]) if values[0] > 0 else UNBOUNDED


def _exponential(values: Range) -> Range:
    low, high = (math.exp(end) if end < 700 else math.inf for end in values)
    return low, high


def _logarithm(values: Range) -> Range:
    low, high = (math.log(end) if end > 0 else -math.inf for end in values)
    return low, high


_ARITHMETIC: dict[str, Callable[[Sequence[Range]], Range]] = {
    "Add": _sum,
    "Sum": _sum,
    "Sub": lambda given: _sum([given[0], _negated(given[1])]),
    "Neg": lambda given: _negated(given[0]),
    "Mul": lambda given: functools.reduce(_product, given),
    "Div": lambda given: _product(given[0], _reciprocal(given[1])),
    "Reciprocal": lambda given: _reciprocal(given[0]),
    "Exp": lambda given: _exponential(given[0]),
    "Log": lambda given: _logarithm(given[0]),
    "Concat": _union,
    "Mean": _union,
    "Max": _union,
    "Min": _union,
    "Where": lambda given: _union(given[1:]),
}
