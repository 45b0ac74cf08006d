"""Follow the batch axis through a graph, one operator at a time.

Comparing batched and single answers misses an operator that mixes rows only for some values, as
`x / 255 if x.max() > 1 else x` does. So the graph is run with one row and with several, only to learn its
tensors' shapes. The axis that grew holds the rows. Every tensor that depends on the input must have such an
axis, and every operator must be of a kind that is known to leave it alone.
"""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from haizen.core.tensors import Array, Tensors

# One count is even and small, the other odd and larger, so no axis can match both by chance.
_ROW_COUNTS = (2, 9)
_SHAPES_TRACED = 2


class MayMixRows(Exception):
    """Raised when a graph cannot be shown to keep its rows apart. The message says why."""


@dataclass
class Tensor:
    """What the two runs showed of one tensor."""

    shape: tuple[int, ...] = ()  # The shape in the run with one row.
    axis: int | None = None  # The axis that holds the rows.
    # A reshape can merge earlier axes into the row axis. This is the product of their sizes.
    outer: int = 1
    # The tensor's value in each run, if it does not depend on the input's values.
    values: Sequence[Array] = ()
    varies: bool = False  # True if the value depends on the number of rows, as a shape does.


@dataclass(frozen=True)
class Step:
    """An operator as its rule sees it. An operand that was left out is an empty Tensor."""

    inputs: Sequence[Tensor]
    output: Tensor
    attributes: Mapping[str, Any]
    rows: int  # The number of rows in the second run.

    def numbers(self, position: int) -> list[int]:
        """Returns the integers in a parameter operand, such as a list of axes."""
        values = self.inputs[position].values if position < len(self.inputs) else ()
        return [int(each) for each in np.ravel(values[0])] if values else []

    def avoids(self, *axes: int, operands: slice = slice(None)) -> bool:
        """Whether none of these axes holds an operand's rows."""
        return not any(
            each.axis in [axis % len(each.shape) for axis in axes]
            for each in self.inputs[operands]
            if each.axis is not None
        )


@dataclass(frozen=True)
class Rule:
    """The conditions under which an operator keeps rows apart, besides its results having a row axis."""

    allows: Callable[[Step], bool] = lambda step: True
    # How many of its first operands may hold rows. The others are weights or parameters.
    takes_rows: int | None = None
    # The operands that only give the result's shape. They are exempt, since the shape is checked itself.
    sizes: Collection[int] = ()
    reshapes: bool = False
    # For an operator that indexes its first operand by its second, this is the same lookup in NumPy.
    selects: Callable[[Array, Array, Mapping[str, Any]], Array] | None = None


@dataclass(frozen=True)
class Operator:
    kind: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    rule: Rule | None = None
    attributes: Mapping[str, Any] = field(default_factory=dict)
    reads_only_shapes: bool = False


class Graph(Protocol):
    inputs: dict[str, str]  # The tensor for each name in a request.
    outputs: list[str]
    operators: list[Operator]  # The operators are in topological order.

    def tracer(self, shapes: Sequence[str], values: Sequence[str]) -> Callable[[Tensors], Sequence[Array]]:
        """Returns a function that runs the graph.

        It gives the shapes of the `shapes` tensors, followed by the values of the `values` tensors.
        """
        ...

    def is_a_weight(self, tensor: str) -> bool:
        """Whether a constant is a weight and not a parameter such as an axis.

        No rule needs a weight's value.
        """
        ...


# BY_SHAPE is for operators that cannot mix rows without removing or duplicating the row axis, which shows in
# the shapes. That holds for element-wise arithmetic, reductions, transposes and matrix products.
BY_SHAPE = Rule()
RESHAPE = Rule(takes_rows=1, sizes=(1,), reshapes=True)


def rows_first(step: Step) -> bool:
    """The test for an operator that treats each index of the first axis separately, as a convolution does."""
    ranked = len(step.inputs[0].shape) > 1 and step.inputs[0].axis == 0
    return ranked and all(each.axis in (0, None) for each in step.inputs)


def einsum_keeps_rows(step: Step) -> bool:
    """Whether the row axis has the same letter in all operands. Otherwise rows would be summed together."""
    terms = step.attributes["equation"].decode().replace(" ", "").split("->")[0].split(",")
    letters = {
        term.replace("...", "." * (len(each.shape) - len(term) + 3))[each.axis]
        for term, each in zip(terms, step.inputs, strict=True)
        if each.axis is not None
    }
    return len(letters) == 1


def check_rows_stay_apart(graph: Graph, examples: Iterable[Tensors]) -> None:
    """Raises MayMixRows unless each row of every output comes from the same row of the inputs alone."""
    data, shaped, steps = set(graph.inputs.values()), set[str](), []
    read = {*graph.outputs, *(name for operator in graph.operators for name in operator.inputs)}
    for operator in graph.operators:
        if not operator.reads_only_shapes and data.intersection(operator.inputs):
            if operator.rule is None:
                raise MayMixRows(f"{operator.kind} is not known to keep rows apart")
            data.update(read.intersection(operator.outputs) - {""})
            steps.append((operator, operator.rule))
        elif any(name in data or name in shaped for name in operator.inputs):
            shaped.update(operator.outputs)
    operands = {*graph.outputs, *(name for operator, _ in steps for name in operator.inputs)} - data - {""}
    fixed = [name for name in operands if name in shaped or not graph.is_a_weight(name)]
    names = list(data)
    try:
        trace = graph.tracer(names, fixed)
        runs = []
        for row in _first_rows(examples):
            one = trace(_copies(row, 1))
            runs += [(one, trace(_copies(row, count)), count) for count in _ROW_COUNTS]
    except Exception as error:
        raise MayMixRows("it does not run on any number of rows") from error
    if not runs:
        raise MayMixRows("its inputs have no first axis in common")
    for one, many, count in runs:
        seen = list(zip(one, many, strict=True))
        tensors = {name: _data(*shapes, count) for name, shapes in zip(names, seen, strict=False)}
        tensors |= {
            name: _fixed(*values, count) for name, values in zip(fixed, seen[len(names) :], strict=True)
        }
        for operator, rule in steps:
            inputs = [tensors.get(name) or Tensor() for name in operator.inputs]
            outputs = [tensors[name] for name in operator.outputs if name in data]
            if not all(_holds(rule, Step(inputs, each, operator.attributes, count)) for each in outputs):
                raise MayMixRows(f"{operator.kind} works across rows")
        for name in graph.outputs:
            if (output := tensors.get(name) or Tensor()).axis != 0 or output.shape[0] != 1:
                raise MayMixRows(f"the output {name!r} does not have one row for each")


def _first_rows(examples: Iterable[Tensors]) -> list[Tensors]:
    """Returns single rows of different shapes, since an axis can look right by chance at one size."""
    rows = {
        tuple(array.shape[1:] for array in feeds.values()): {name: array[:1] for name, array in feeds.items()}
        for feeds in examples
        if len(sizes := {array.shape[:1] for array in feeds.values()}) == 1 and sizes.pop() > (0,)
    }
    return list(rows.values())[:_SHAPES_TRACED]


def _copies(row: Tensors, count: int) -> Tensors:
    return {name: np.concatenate([array] * count) for name, array in row.items()}


def _axis_that_grew(one: Sequence[int], many: Sequence[int], rows: int) -> int | None:
    changed = [axis for axis, (size, other) in enumerate(zip(one, many, strict=False)) if size != other]
    is_regular = len(one) == len(many) and len(changed) == 1 and many[changed[0]] == rows * one[changed[0]]
    return changed[0] if is_regular else None


def _data(one: Array, many: Array, rows: int) -> Tensor:
    shape = tuple(one.tolist())
    return Tensor(shape, _axis_that_grew(shape, many.tolist(), rows))


def _fixed(one: Array, many: Array, rows: int) -> Tensor:
    """Describes a tensor that does not depend on the input's values.

    One that repeats for each row, as a class token or a mask of ones does, is treated as having rows.
    """
    axis = _axis_that_grew(one.shape, many.shape, rows)
    if axis is not None and _are_equal(np.concatenate([one] * rows, axis), many):
        return Tensor(one.shape, axis, values=(one, many))
    return Tensor(one.shape, values=(one, many), varies=not _are_equal(one, many))


def _are_equal(one: Array, other: Array) -> bool:
    return np.array_equal(one, other, equal_nan=one.dtype.kind == "f")


def _holds(rule: Rule, step: Step) -> bool:
    first, output = step.inputs[0], step.output
    if output.axis is None:
        return False
    if rule.selects and step.inputs[1].varies:
        return _selects_its_own_row(rule.selects, step)
    operands = [(n, each) for n, each in enumerate(step.inputs) if n not in rule.sizes]
    if any(
        each.axis is not None and not each.values for n, each in enumerate(step.inputs) if n in rule.sizes
    ):
        return False
    rows = [(n, each) for n, each in operands if each.axis is not None]
    if any(each.varies for _, each in operands) or rows[-1][0] >= (rule.takes_rows or len(step.inputs)):
        return False
    if rule.reshapes:
        before = math.prod(first.shape[: first.axis]) * first.outer
        output.outer, rest = divmod(before, math.prod(output.shape[: output.axis]) or 1)
        return not rest and output.outer > 0 and output.shape[output.axis] % output.outer == 0
    output.outer = rows[0][1].outer
    layouts = {
        # The rows of a tensor that holds one value throughout can be taken to be in any order.
        (each.shape[each.axis or 0], output.outer if _is_uniform(each) else each.outer)
        for each in (output, *(each for _, each in rows))
    }
    return len(layouts) == 1 and rule.allows(step)


def _is_uniform(tensor: Tensor) -> bool:
    return bool(tensor.values) and bool((tensor.values[1] == tensor.values[1].flat[:1]).all())


def _selects_its_own_row(select: Callable[[Array, Array, Mapping[str, Any]], Array], step: Step) -> bool:
    """Whether a lookup takes each row's values from that same row.

    Exporters write `mask[rows, columns]` as a lookup by indices that they compute from the batch size.
    """
    source, indices = step.inputs[:2]
    if source.axis is None or source.outer != 1:
        return False
    places = np.arange(size := math.prod(source.shape)).reshape(source.shape)
    rows = [places + number * size for number in range(step.rows)]
    alone = [select(row, indices.values[0], step.attributes) for row in rows]
    together = select(np.concatenate(rows, source.axis), indices.values[1], step.attributes)
    return np.array_equal(np.concatenate(alone, step.output.axis), together)
