"""What a SavedModel's signatures do, read from its graph."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from haizen.compiler.rewrites.tensorflow_inlining import node_name
from haizen.core.predictor import Signature

_CHANGES_STATE = re.compile(
    r"Assign.*|(Resource)?(Sparse)?Apply.*|(Resource)?Scatter(?!Nd$).*|ResourceStridedSliceAssign"
    r"|(Resource)?CountUpTo|LookupTable(Insert|Remove|Import).*|Queue(En|De)queue.*|IteratorGetNext.*"
)


def operations_of(meta_graph: Any, signature: Signature) -> set[str]:
    """Returns the types of all operations that a signature runs, including those in called functions."""
    nodes = {node.name: node for node in meta_graph.graph_def.node}
    functions = {each.signature.name: each for each in meta_graph.graph_def.library.function}
    found: list[Any] = []
    seen = {node_name(spec.node) for spec in signature.inputs}
    waiting = [node_name(spec.node) for spec in signature.outputs]
    while waiting:
        if (name := waiting.pop()) not in seen:
            seen.add(name)
            found.append(nodes[name])
            waiting += map(node_name, nodes[name].input)
    for node in found:  # The list grows as functions are found.
        for name in (node.op, *_functions_named(node.attr.values())):
            if name in functions:
                found += functions.pop(name).node_def
    return {node.op for node in found}


def _functions_named(attributes: Iterable[Any]) -> Iterator[str]:
    for each in attributes:
        yield from (function.name for function in (each.func, *each.list.func))


def changes_state(operations: set[str]) -> bool:
    return any(map(_CHANGES_STATE.fullmatch, operations))


def inputs_used_as_integers(signature: Signature, operations: set[str]) -> set[str]:
    """Returns the inputs that may be used as an index. Engines differ on an index that is out of range."""
    looks_up = any("Gather" in each or each == "OneHot" for each in operations)
    kinds = ("int", "uint", "float") if looks_up and "Cast" in operations else ("int", "uint")
    may_count_a_loop = not operations.isdisjoint(("While", "StatelessWhile", "LoopCond"))
    return {
        spec.name
        for spec in signature.inputs
        if spec.dtype.startswith(kinds) and (not may_count_a_loop or len(spec.shape or ()) > 1)
    }
