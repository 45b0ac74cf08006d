"""Make the constants into which an exporter wrote the batch size follow the number of rows.

Each constant is replaced by an expression that has the same value at the original size. So a wrong guess here
cannot change an answer at that size, and at other sizes the caller's check of independence refuses it.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from haizen.core.tensors import Array

Shape = tuple[int, ...]
# A trace runs the original graph on two lists of names. It gives the shapes of the tensors in the first list,
# and then the values of those in the second.
Trace = Callable[[Sequence[str], Sequence[str]], Sequence[Array]]

# For each of these operators, the operand at this position gives the result's shape.
_SIZES_AT = {"Reshape": 1, "Expand": 1, "Resize": 3, "ConstantOfShape": 0}
_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
_LOOKUPS = ("Gather", "GatherND")
_RECURRENT = ("LSTM", "GRU", "RNN")
_BROADCASTING = (
    "Add", "And", "Div", "Equal", "Greater", "Less", "Max", "Min", "Mul", "Or", "Pow", "Sub", "Sum", "Where",
)  # fmt: skip


class _Rows(NamedTuple):
    axis: int
    inner: int = 1  # How far along that axis the next row starts, if a reshape merged later axes into it.


class _Operand(NamedTuple):
    """A constant that may hold the batch size."""

    node: onnx.NodeProto
    position: int
    axis: int  # For sizes, the entry that counts rows. Otherwise, the axis along which the rows repeat.
    is_sizes: bool


def follow_the_batch(model: onnx.ModelProto, size: int, trace: Trace) -> None:
    graph = model.graph
    names = list({name for node in graph.node for name in (*node.input, *node.output) if name})
    shapes = {name: tuple(each.tolist()) for name, each in zip(names, trace(names, ()), strict=True)}
    # Several reshapes may share one shape.
    found = {(*each.node.output, each.position): each for each in _Search(graph, shapes, size).operands()}
    if not (operands := list(found.values())):
        return
    values = trace((), [each.node.input[each.position] for each in operands])
    nodes = _Nodes(graph, size)
    for (node, position, axis, is_sizes), value in zip(operands, values, strict=True):
        if name := (nodes.scaled if is_sizes else nodes.continued)(value, axis):
            node.input[position] = name
    for position, node in enumerate(nodes.made):  # They read only an input's shape, so they can come first.
        graph.node.insert(position, node)
    _drop_the_unused(graph)


class _Search:
    """Follows the rows through the graph, and finds the constants that meet them."""

    def __init__(self, graph: onnx.GraphProto, shapes: Mapping[str, Shape], size: int) -> None:
        self._graph, self._shapes, self._size = graph, shapes, size
        self._rows = {each.name: _Rows(0) for each in graph.input}
        self._varying = set(self._rows)  # These depend on an input's values, or on its shape.
        self._makers = {name: node for node in graph.node for name in node.output}

    def operands(self) -> Iterator[_Operand]:
        rows, shapes = self._rows, self._shapes
        for node in self._graph.node:
            if not self._varying.isdisjoint(node.input):
                self._varying.update(node.output)
            source = next((name for name in node.input if name in rows), None)
            if source is None or node.op_type in ("Shape", "Size"):
                continue
            for name in filter(None, node.output):
                if found := _rows_after(node, rows[source], shapes[source], shapes[name], self._size):
                    rows[name] = found
            if result := next((name for name in node.output if name in rows), None):
                yield from self._operands_of(node, rows[result].axis, shapes[result])

    def _operands_of(self, node: onnx.NodeProto, axis: int, result: Shape) -> Iterator[_Operand]:
        for position, name in enumerate(node.input):
            if not name or name in self._rows:
                continue
            shape, own = self._shapes[name], None
            if position == _SIZES_AT.get(node.op_type):
                yield from self._sizes(node, position, axis - len(result) + shape[0])
            elif node.op_type in _RECURRENT and position in (5, 6):  # These are the first states.
                own = 1
            elif node.op_type in _LOOKUPS and position == 1:
                own = 0
            elif node.op_type in ("Concat", "Expand", *_BROADCASTING):
                own = axis - len(result) + len(shape)
            if own is None or not 0 <= own < len(shape) or shape[own] != result[axis]:
                continue
            if name not in self._varying:
                yield _Operand(node, position, own, is_sizes=False)
            elif maker := self._makers.get(name):  # It is made of constants and of the inputs' shapes.
                yield from self._operands_of(maker, own, shape)

    def _sizes(self, node: onnx.NodeProto, position: int, entry: int) -> Iterator[_Operand]:
        """Yields the constant that holds an entry of a shape. If other axes are free, it is one piece."""
        if not 0 <= entry < self._shapes[name := node.input[position]][0]:
            return
        if name not in self._varying:
            yield _Operand(node, position, entry, is_sizes=True)
        elif (maker := self._makers.get(name)) and maker.op_type == "Concat":
            for place, piece in enumerate(maker.input):
                yield from self._sizes(maker, place, entry)
                entry -= self._shapes[piece][0]


def _rows_after(node: onnx.NodeProto, rows: _Rows, before: Shape, after: Shape, size: int) -> _Rows | None:
    """Guesses which axis of an operator's result holds the rows."""
    if node.op_type == "Transpose":
        order = next((list(each.ints) for each in node.attribute), range(len(before))[::-1])
        return _Rows(order.index(rows.axis), rows.inner)
    if node.op_type in _RESHAPES:
        stride = rows.inner * math.prod(before[rows.axis + 1 :])
        for axis in range(len(after)):
            inner, rest = divmod(stride, math.prod(after[axis + 1 :]) or 1)
            if inner and not rest and after[axis] % (inner * size) == 0:
                return _Rows(axis, inner)
        return None
    if node.op_type in _RECURRENT:
        return _Rows(len(after) - 2)
    # Broadcasting aligns the last axes. A lookup or a reduction may keep either end in place.
    from_the_end = rows.axis + len(after) - len(before)
    removes_an_earlier_axis = len(after) < len(before) and rows.axis > 0
    is_aligned_right = node.op_type in (*_BROADCASTING, "Expand", "MatMul") or removes_an_earlier_axis
    for axis in (from_the_end, rows.axis) if is_aligned_right else (rows.axis, from_the_end):
        if 0 <= axis < len(after) and after[axis] == before[rows.axis]:
            return _Rows(axis, rows.inner)
    return _Rows(0) if node.op_type in _LOOKUPS and after[:1] == (size,) else None


class _Nodes:
    def __init__(self, graph: onnx.GraphProto, size: int) -> None:
        self._graph, self._size = graph, size
        self.made: list[onnx.NodeProto] = []
        self._rows = self.add("Gather", self.add("Shape", graph.input[0].name), self.constant(np.array([0])))

    def constant(self, value: Array) -> str:
        name = f"haizen_batch_constant_{len(self._graph.initializer)}"
        self._graph.initializer.append(numpy_helper.from_array(value, name))
        return name

    def add(self, operator: str, *inputs: str, **attributes: int) -> str:
        name = f"haizen_batch_{len(self.made)}"
        self.made.append(helper.make_node(operator, inputs, [name], None, None, None, None, **attributes))
        return name

    def scaled(self, sizes: Array, entry: int) -> str | None:
        """Returns `sizes` with one entry in proportion to the number of rows, if it can be."""
        if sizes[entry] <= 0 or sizes[entry] % self._size:
            return None
        pieces = [self.constant(each) if each.size else "" for each in (sizes[:entry], sizes[entry + 1 :])]
        pieces.insert(1, self.add("Mul", self._rows, self.constant(sizes[entry : entry + 1] // self._size)))
        return self.add("Concat", *filter(None, pieces), axis=0)

    def continued(self, value: Array, axis: int) -> str | None:
        """Returns `value` for any number of rows, if its rows are all alike or are indices that count up."""
        first = value.take([0], axis)
        if (value == first).all():
            sizes = self.scaled(np.array(value.shape), axis)
            return sizes and self.add("Expand", self.constant(first), sizes)
        if value.dtype != np.int64 or value.shape[axis] != self._size:
            return None
        step = value.take([1], axis) - first
        if (np.diff(value, axis=axis) != step).any():
            return None
        zero, one = self.constant(np.array(0)), self.constant(np.array(1))
        counts = self.add("Range", zero, self.add("Gather", self._rows, zero), one)
        column = self.constant(np.where(np.arange(value.ndim) == axis, -1, 1))
        offsets = self.add("Mul", self.add("Reshape", counts, column), self.constant(step))
        return self.add("Add", self.constant(first), offsets)


def _drop_the_unused(graph: onnx.GraphProto) -> None:
    """Drops the replaced constants. One that only a branch reads goes too, and the check then fails."""
    used = {each.name for each in graph.output}
    for position in reversed(range(len(graph.node))):
        if used.isdisjoint(graph.node[position].output):
            del graph.node[position]
        else:
            used.update(graph.node[position].input)
    for position in reversed(range(len(graph.initializer))):
        if graph.initializer[position].name not in used:
            del graph.initializer[position]
