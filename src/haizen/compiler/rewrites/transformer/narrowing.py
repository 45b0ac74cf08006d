"""Compute only one token of each row, from the layer on after which no other is read."""

import functools
from collections import defaultdict

import numpy as np
import onnx

from haizen.compiler.rewrites.transformer.attention import is_attention, linear_of
from haizen.compiler.rewrites.transformer.graph import Graph, attribute


class _FirstToken:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def read_by(self, node: onnx.NodeProto) -> str | None:
        """Returns the tensor of which a node reads only this token, if there is one."""
        is_a_pick = node.op_type == "Gather" and attribute(node, "axis") == 1
        return node.input[0] if is_a_pick and self._graph.scalar(node.input[1]) == 0 else None

    def of(self, tokens: str) -> str:
        return self._graph.add("Gather", tokens, self._graph.constant([0]), axis=1)

    def of_the_bias(self, bias: str) -> str:
        return self._graph.add("Gather", bias, self._graph.constant([0]), axis=2)

    def give(self, node: onnx.NodeProto, token: str) -> None:
        node.input[0] = token


class _MarkedToken(_FirstToken):
    """The token at which an input has its row's only 1. The graph picks it by a product with that input."""

    def __init__(self, graph: Graph, marks: str) -> None:
        self._graph, self._marks = graph, marks

    def read_by(self, node: onnx.NodeProto) -> str | None:
        row = self._graph.made_by(node.input[0], "Reshape") if node.op_type == "MatMul" else None
        return node.input[1] if row and row.input[0] == self._marks else None

    def of(self, tokens: str) -> str:
        return self._graph.add("MatMul", self._graph.reshape(self._marks, 0, 1, -1), tokens)

    def of_the_bias(self, bias: str) -> str:
        graph = self._graph
        finite = graph.add("Max", bias, graph.constant(np.finfo(np.float32).min, "float32"))
        for_all = graph.add("Expand", finite, graph.sizes((1, 1, "tokens", "tokens")))
        return graph.add("MatMul", graph.reshape(self._marks, 0, 1, 1, -1), for_all)

    def give(self, node: onnx.NodeProto, token: str) -> None:
        self._graph.replace(node.output[0], token)


def compute_only_what_is_read(graph: Graph, marks: str | None) -> None:
    """`marks` is an input that marks the token to read. Without it, that is the first."""
    _narrow(graph, _MarkedToken(graph, marks) if marks else _FirstToken(graph))
    for node in graph.nodes():
        if is_attention(node) and graph.shapes[node.input[0]][1] == 1:
            _attend_without_keys_and_values(graph, node)


def _narrow(graph: Graph, token: _FirstToken) -> None:
    nodes = graph.nodes()
    # For each tensor, whether each of its readers needs only that token.
    needs: dict[str, list[bool]] = defaultdict(list, {name: [False] for name in graph.outputs})
    narrowed: set[str] = set()
    for node in reversed(nodes):
        result = node.output[0]
        if all(needs[result]) and (is_attention(node) or graph.is_tokenwise(node)):
            narrowed.add(result)
        for position, name in enumerate(node.input):
            is_passed_on = result in narrowed and not (is_attention(node) and position)
            needs[name].append(is_passed_on or name == token.read_by(node))

    @functools.cache
    def one_of(tensor: str) -> str:
        if tensor in graph.fixed or not tensor or graph.shapes[tensor][1] == 1:
            return tensor
        if tensor not in narrowed:
            result = token.of(tensor)
        elif is_attention(node := graph.makers[tensor]):
            bias = map(token.of_the_bias, node.input[3:])
            result = graph.copy(node, [one_of(node.input[0]), *node.input[1:3], *bias])
        else:
            result = graph.copy(node, map(one_of, node.input))
        graph.shapes[result] = ("rows", 1, graph.shapes[tensor][2])
        return result

    for node in nodes:
        if (source := token.read_by(node)) in narrowed:
            token.give(node, one_of(source))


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
