"""A graph network's vertices that are not layers."""

import functools
from collections.abc import Callable

from haizen.compiler.importers.dl4j.builder import Builder, Value, integers
from haizen.compiler.importers.dl4j.parts import Part
from haizen.compiler.importers.dl4j.preprocessors import build_preprocessor
from haizen.compiler.importers.dl4j.recurrent import last_step
from haizen.core.errors import SetupError

_OPERATORS = {"Add": "Add", "Subtract": "Sub", "Product": "Mul", "Average": "Add", "Max": "Max"}


def only(values: list[Value], part: Part) -> Value:
    if len(values) != 1:
        raise SetupError(f"{part.kind} takes one input, but has {len(values)}")
    return values[0]


def build_vertex(graph: Builder, vertex: Part, values: list[Value]) -> Value:
    if vertex.kind in _OF_SEVERAL:
        for value in values:
            value.expect(values[0].rank, vertex)
        result = _OF_SEVERAL[vertex.kind](graph, vertex, values)
    else:
        result = vertex.entry_in(_OF_ONE)(graph, vertex, only(values, vertex))
    vertex.refuse_the_rest()
    return result


def _element_wise(graph: Builder, vertex: Part, values: list[Value]) -> Value:
    if (kind := vertex.one_of("op", *_OPERATORS)) == "Subtract" and len(values) != 2:
        raise vertex.refusal("op", f" and {len(values)} inputs")
    result = functools.reduce(lambda x, y: graph.node(_OPERATORS[kind], x, y), values)
    return graph.node("Div", result, len(values)) if kind == "Average" else result


def _subset(graph: Builder, vertex: Part, x: Value) -> Value:
    first = vertex.size("from", least=0)
    return graph.node("Slice", x, integers(first), integers(vertex.size("to", least=first) + 1), integers(1))


def _last_step(graph: Builder, vertex: Part, x: Value) -> Value:
    vertex.get("maskArrayInputName")  # A request has no mask.
    return last_step(graph, vertex, x)


_OF_SEVERAL: dict[str, Callable[[Builder, Part, list[Value]], Value]] = {
    "MergeVertex": lambda graph, vertex, values: graph.node(
        "Concat", *values, axis=vertex.one_of("mergeAxis", 1)
    ),
    "ElementWiseVertex": _element_wise,
}
_OF_ONE: dict[str, Callable[[Builder, Part, Value], Value]] = {
    "SubsetVertex": _subset,
    "ScaleVertex": lambda graph, vertex, x: graph.node("Mul", x, vertex.number("scaleFactor")),
    "ShiftVertex": lambda graph, vertex, x: graph.node("Add", x, vertex.number("shiftFactor")),
    "LastTimeStepVertex": _last_step,
    "PreprocessorVertex": lambda graph, vertex, x: build_preprocessor(
        graph, vertex.part("preProcessor", "preprocessor"), x
    ),
}
VERTICES = _OF_SEVERAL | _OF_ONE
