"""Find each multi-head attention among a graph's operators, and put one node in its place.

That node reads queries, keys and values of [rows, tokens, width], and may read a bias of rank 4 for the
scores. Exporters arrange the heads in many ways, so reshapes and transposes are judged by what they do to a
numbered array, and not by their order.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx

from haizen.compiler.rewrites.transformer.graph import Graph, attribute, opset_of
from haizen.compiler.rewrites.transformer.tracing import TEXT_RUNS
from haizen.core.tensors import Array

DOMAIN = "haizen"
_REARRANGE = ("Identity", "Reshape", "Transpose")
_HIDES_A_SCORE = -1e4  # Softmax gives a score this low no share.
_SIZES = dict(zip(("rows", "tokens"), TEXT_RUNS[0], strict=True))
_BY_HEAD, _KEYS_BY_HEAD = (0, 2, 1, 3), (0, 2, 3, 1)


class _Scores(NamedTuple):
    product: onnx.NodeProto
    scale: float = 1
    biases: tuple[str, ...] = ()


class Linear(NamedTuple):
    source: str
    weights: str
    product: str
    bias: str | None


def is_attention(node: onnx.NodeProto) -> bool:
    return node.domain == DOMAIN


def linear_of(graph: Graph, tensor: str) -> Linear | None:
    """Returns the dense layer that gives a tensor, if one does."""
    bias, node = None, graph.made_by(tensor, "Add")
    if node and graph.is_tokenwise(node) and len(operands := graph.varying(node)) == 1:
        (tensor,), bias = operands, next(name for name in node.input if name in graph.fixed)
    node = graph.made_by(tensor, "MatMul")
    return Linear(node.input[0], node.input[1], tensor, bias) if node and graph.is_tokenwise(node) else None


def fuse_attention(graph: Graph) -> int:
    """Returns how many were found."""
    results = [node.output[0] for node in graph.nodes() if node.op_type == "Reshape"]
    before = _read_for_their_values(graph)
    count = sum(graph.holds_tokens(result) and _fuse(graph, result) for result in results)
    # Exports read sizes from queries and scores, which would then be computed for nothing else.
    replaced = before - _read_for_their_values(graph)
    for node in graph.nodes():
        if node.op_type == "Shape" and node.input[0] in replaced and len(graph.shapes[node.input[0]]) > 2:
            graph.read_from_the_input(node)
    return count


def _read_for_their_values(graph: Graph) -> set[str]:
    found = set(graph.outputs)
    for node in reversed(graph.nodes()):
        if node.op_type != "Shape" and found.intersection(node.output):
            found.update(node.input)
    return found


def _fuse(graph: Graph, result: str) -> bool:
    gathered, steps = _steps_back(graph, result)
    mixing = graph.made_by(gathered, "MatMul")
    softmax = mixing and graph.made_by(_unguarded(graph, mixing.input[0]), "Softmax")
    if not mixing or not softmax or len(shape := graph.shapes[softmax.input[0]]) != 4:
        return False
    heads, scores = shape[1], _scores(graph, softmax.input[0])
    axis = attribute(softmax, "axis", -1 if opset_of(graph.model) >= 13 else 1)
    if not scores or not isinstance(heads, int) or axis not in (-1, 3):
        return False
    operands, scale = list[str](), scores.scale
    for tensor, order in ((scores.product.input[0], _BY_HEAD), (scores.product.input[1], _KEYS_BY_HEAD)):
        source, factor = _before_the_heads(graph, tensor, heads, order)
        operands, scale = [*operands, source], scale * factor
    values, factor = _before_the_heads(graph, mixing.input[1], heads, _BY_HEAD)
    queries, keys = operands
    if not (queries and keys and values) or factor != 1 or not scale > 0:
        return False
    if (graph.shapes[queries], graph.shapes[keys]) != (graph.shapes[result], graph.shapes[values]):
        return False
    joined = _numbered(graph, result)
    if not _moves(graph, steps, _by_head(joined, heads, _BY_HEAD), joined):
        return False
    # The keys' bias adds the same amount to all scores of one query, which softmax ignores.
    keys = layer.product if (layer := linear_of(graph, keys)) else keys
    bias = [_total(graph, scores.biases)] if scores.biases else []
    node = onnx.helper.make_node(
        "Attention", [queries, keys, values, *bias], [result], domain=DOMAIN, heads=heads, scale=float(scale)
    )
    graph.makers[result] = node
    return True


def _total(graph: Graph, biases: Sequence[str]) -> str:
    total = graph.add("Sum", *biases) if biases[1:] else biases[0]
    return graph.add("Expand", total, graph.constant([1, 1, 1, 1]))


def _unguarded(graph: Graph, shares: str) -> str:
    """Skips PyTorch's guard for a row that is wholly masked, which a row with a text in it never is."""
    if node := graph.made_by(shares, "Identity"):
        return _unguarded(graph, node.input[0])
    guard = graph.made_by(shares, "Where")
    test = guard and graph.made_by(guard.input[0], "IsNaN")
    return guard.input[2] if guard and test and test.input[0] == guard.input[2] else shares


def _scaled(graph: Graph, tensor: str) -> tuple[str, float] | None:
    """If a tensor is another times a number, returns those two."""
    node = graph.made_by(tensor, "Mul", "Div")
    for source, other in (node.input, node.input[::-1])[: 1 + (node.op_type == "Mul")] if node else ():
        if node and (number := graph.scalar(other)) and graph.shapes[source] == graph.shapes[tensor]:
            return source, number if node.op_type == "Mul" else 1 / number
    return None


def _scores(graph: Graph, tensor: str, depth: int = 6) -> _Scores | None:
    """Follows softmax's input back to the product of queries and keys, through at most `depth` nodes."""
    if product := graph.made_by(tensor, "MatMul"):
        return _Scores(product)
    if not depth:
        return None
    if scaled := _scaled(graph, tensor):
        found = _scores(graph, scaled[0], depth - 1)
        return found._replace(scale=found.scale * scaled[1]) if found and not found.biases else None
    node = graph.made_by(tensor, "Add", "Where")
    operands = node.input[-2:] if node else []
    for position, source in enumerate(operands):
        found = _scores(graph, source, depth - 1) if graph.shapes[source] == graph.shapes[tensor] else None
        if not node or not found:
            continue
        bias = operands[1 - position]
        if node.op_type == "Where":
            if (graph.scalar(bias) or 0) > _HIDES_A_SCORE:
                return None
            choices = [bias, bias]
            choices[position] = graph.constant(0, "float32")
            bias = graph.add("Where", node.input[0], *choices)
        return found._replace(biases=(*found.biases, bias))
    return None


def _steps_back(graph: Graph, tensor: str) -> tuple[str, list[onnx.NodeProto]]:
    """Returns the tensor that `tensor` is a rearrangement of, and the nodes from there to here."""
    steps: list[onnx.NodeProto] = []
    while node := graph.made_by(tensor, *_REARRANGE):
        tensor, steps = node.input[0], [node, *steps]
    return tensor, steps


def _before_the_heads(graph: Graph, tensor: str, heads: int, order: Sequence[int]) -> tuple[str, float]:
    """Returns the tokens' vectors that were split into heads in that order, or "", and their factor."""
    source, steps, factor = tensor, list[onnx.NodeProto](), 1.0
    while True:
        source, more = _steps_back(graph, source)
        steps = more + steps
        if not (scaled := _scaled(graph, source)):
            break
        source, factor = scaled[0], factor * scaled[1]
    if not graph.holds_tokens(source):
        return "", 1
    whole = _numbered(graph, source)
    return source if _moves(graph, steps, whole, _by_head(whole, heads, order)) else "", factor


def _sizes(graph: Graph, tensor: str) -> list[int]:
    """Returns a tensor's shape in one run. A size that follows no axis of the input is left to NumPy."""
    return [_SIZES[size] if isinstance(size, str) else size or -1 for size in graph.shapes[tensor]]


def _numbered(graph: Graph, tensor: str) -> Array:
    sizes = _sizes(graph, tensor)
    return np.arange(np.prod(sizes), dtype=np.int32).reshape(sizes)


def _by_head(tokens: Array, heads: int, order: Sequence[int]) -> Array:
    if tokens.shape[2] % heads:
        return np.empty(0)
    return tokens.reshape(*tokens.shape[:2], heads, -1).transpose(order)


def _moves(graph: Graph, steps: Sequence[onnx.NodeProto], before: Array, after: Array) -> bool:
    """Whether the steps turn one array into the other."""
    try:
        for node in steps:
            is_a_transpose, sizes = node.op_type == "Transpose", _sizes(graph, node.output[0])
            before = before.transpose(attribute(node, "perm")) if is_a_transpose else before.reshape(sizes)
    except ValueError:
        return False
    return np.array_equal(before, after)
