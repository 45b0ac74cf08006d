"""Learn the shapes of a graph's tensors by running it twice, since exports seldom declare them."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from haizen.compiler.rewrites.transformer.graph import Graph, Shape, Size, computed_from
from haizen.core.tensors import Array, Tensors
from haizen.runtime.engines.onnxruntime import unoptimised_session

# The rows and tokens of each run. They differ in such a way that no other size follows either by chance.
TEXT_RUNS = ((2, 7), (3, 5))
_PICTURE_ROWS = (1, 2)
# The operators whose second and later operands are parameters that a rewrite may need.
_HAVE_PARAMETERS = ("Div", "Gather", "Mul", "ReduceMean", "Slice", "Where")
_LARGEST_PARAMETER = 8  # In elements.


def traced(model: onnx.ModelProto, folder: Path, example: Tensors, is_text: bool) -> Graph:
    """`example` is an input of the graph, and `folder` holds its weights."""
    graph = model.graph
    shapes: dict[str, Shape] = {each.name: tuple(each.dims) for each in graph.initializer}
    names = [*(each.name for each in graph.input), *(n for node in graph.node for n in node.output if n)]
    large = {each.name for each in graph.initializer if math.prod(each.dims) > _LARGEST_PARAMETER}
    of_values = computed_from((each.name for each in graph.input), graph.node)
    wanted = {
        name
        for node in graph.node
        if node.op_type in _HAVE_PARAMETERS
        for name in (*node.input[node.op_type != "Mul" :], *node.output)
        if name and name not in of_values and name not in large
    }
    sizes = TEXT_RUNS if is_text else [(rows, None) for rows in _PICTURE_ROWS]
    runs = [
        {
            name: np.resize(array[0], (rows, *((tokens,) if tokens else array.shape[1:])))
            for name, array in example.items()
        }
        for rows, tokens in sizes
    ]
    pairs = _seen(model, folder, names, list(wanted), runs)
    rows, tokens = zip(*sizes, strict=True)
    axes: dict[tuple[int | None, ...], Size] = {rows: "rows", tokens: "tokens"}
    for name, (one, other) in zip(names, pairs, strict=False):
        both = zip(one.tolist(), other.tolist(), strict=False)
        shapes[name] = tuple(first if first == then else axes.get((first, then)) for first, then in both)
    steady = {
        name: one
        for name, (one, other) in zip(wanted, pairs[len(names) :], strict=True)
        if one.size <= _LARGEST_PARAMETER and np.array_equal(one, other)
    }
    fixed = _fixed(graph, steady)
    return Graph(model, shapes, fixed, {name: value for name, value in steady.items() if name in fixed})


def _seen(
    model: onnx.ModelProto, folder: Path, shapes: Sequence[str], values: Sequence[str], runs: list[Tensors]
) -> list[tuple[Array, Array]]:
    """Returns the shapes and then the values of those tensors, in each of the two runs."""
    probe = onnx.ModelProto()
    probe.CopyFrom(model)
    del probe.graph.output[:]
    for number, name in enumerate((*shapes, *values)):
        kind, result = "Shape" if number < len(shapes) else "Identity", f"haizen_traced_{number}"
        probe.graph.node.append(helper.make_node(kind, [name], [result]))
        probe.graph.output.add(name=result)
    session = unoptimised_session(probe.SerializeToString(), folder)
    one, other = (session.run(feeds).values() for feeds in runs)
    return list(zip(one, other, strict=True))


def _fixed(graph: onnx.GraphProto, steady: Tensors) -> set[str]:
    """Returns the tensors that come only from weights, and from sizes such as a head's that never change."""
    fixed, shapes = {each.name for each in graph.initializer}, set[str]()
    for node in graph.node:
        operands = [name for name in node.input if name and name not in fixed]
        is_a_size = (
            node.op_type in ("Gather", "Slice") and operands == node.input[:1] and operands[0] in shapes
        )
        if not operands or (is_a_size and node.output[0] in steady):
            fixed.update(filter(None, node.output))
        elif node.op_type == "Shape":
            shapes.update(node.output)
    return fixed
