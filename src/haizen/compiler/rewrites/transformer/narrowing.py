"""Compute only the first token of each row, from the layer on after which no other is read."""

import functools
from collections import defaultdict

import onnx

from haizen.compiler.rewrites.transformer.attention import is_attention, linear_of
from haizen.compiler.rewrites.transformer.graph import Graph, attribute


def compute_only_what_is_read(graph: Graph) -> None:
    _narrow(graph)
    for node in graph.nodes():
        if is_attention(node) and graph.shapes[node.input[0]][1] == 1:
            _attend_without_keys_and_values(graph, node)


def _picks_the_first(graph: Graph, node: onnx.NodeProto) -> bool:
    if node.op_type != "Gather" or attribute(node, "axis") != 1 or not graph.holds_tokens(node.input[0]):
        return False
    return graph.scalar(node.input[1]) == 0


def _narrow(graph: Graph) -> None:
    nodes = graph.nodes()
    # For each tensor, whether each of its readers needs only the first token.
    needs: dict[str, list[bool]] = defaultdict(list, {name: [False] for name in graph.outputs})
    narrowed: set[str] = set()
    for node in reversed(nodes):
        result = node.output[0]
        if all(needs[result]) and (is_attention(node) or graph.is_tokenwise(node)):
            narrowed.add(result)
        for position, name in enumerate(node.input):
            is_passed_on = result in narrowed and not (is_attention(node) and position)
            needs[name].append(is_passed_on or _picks_the_first(graph, node))

    @functools.cache
    def first(tensor: str) -> str:
        if tensor in graph.fixed or not tensor or graph.shapes[tensor][1] == 1:
            return tensor
        if tensor not in narrowed:
            result = graph.add("Gather", tensor, graph.constant([0]), axis=1)
        elif is_attention(node := graph.makers[tensor]):
            bias = [graph.add("Gather", each, graph.constant([0]), axis=2) for each in node.input[3:]]
            result = graph.copy(node, [first(node.input[0]), *node.input[1:3], *bias])
        else:
            result = graph.copy(node, map(first, node.input))
        graph.shapes[result] = ("rows", 1, graph.shapes[tensor][2])
        return result

    for node in nodes:
        if _picks_the_first(graph, node) and node.input[0] in narrowed:
            node.input[0] = first(node.input[0])


def _attend_without_keys_and_values(graph: Graph, node: onnx.NodeProto) -> None:
    """With one query a row, the keys' and values' weights are applied once a row instead of once a token.

    A head's scores q(xK)' are (qK')x', and what it gathers with the shares s, s(xV), is (sx)V.
    """
    keys, values = (linear_of(graph, name) for name in node.input[1:3])
    width, heads = graph.shapes[node.input[0]][2], attribute(node, "heads")
    if not keys or not values or graph.shapes[node.input[2]][2] != width or not isinstance(width, int):
        return
    add, transpose, size = graph.add, graph.transpose, width // heads
    queries = add("Mul", node.input[0], graph.constant(attribute(node, "scale"), "float32"))
    queries = transpose(graph.reshape(queries, -1, heads, size), 1, 0, 2)
    probes = add("MatMul", queries, transpose(graph.reshape(keys.weights, -1, heads, size), 1, 2, 0))
    scores = transpose(add("MatMul", keys.source, transpose(probes, 1, 2, 0)), 0, 2, 1)
    for bias in node.input[3:]:
        scores = add("Add", scores, graph.reshape(bias, 0, 0, -1))
    mixed = transpose(add("MatMul", add("Softmax", scores, axis=-1), values.source), 1, 0, 2)
    gathered = add("MatMul", mixed, transpose(graph.reshape(values.weights, -1, heads, size), 1, 0, 2))
    gathered = graph.reshape(transpose(gathered, 1, 0, 2), -1, 1, width)
    # The shares add up to 1, so the values' bias passes through whole.
    graph.replace(node.output[0], add("Add", gathered, values.bias) if values.bias else gathered)
