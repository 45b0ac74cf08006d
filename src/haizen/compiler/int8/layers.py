"""Find the products of a tensor and a constant matrix, which are what int8 speeds up."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import onnx
from onnx import helper

_LONGEST_SUM = 2**16  # A longer sum of int8 products could overflow 32 bits.

# No result of these is lower. GELU's bound holds for its tanh approximation too.
_LOWEST = {"Gelu": -0.1701, "Relu": 0.0}
# If any value of a token is NaN in the input of one of these, all of the token's results are.
_SPREAD_NAN = (
    "Attention", "Gemm", "LayerNormalization", "MatMul", "MultiHeadAttention", "RMSNormalization",
    "SimplifiedLayerNormalization",
)  # fmt: skip
# These make no NaN of finite numbers, and do not put some tokens' values beside others'.
_MAKE_NO_NAN = (
    "Add", "BiasGelu", "Erf", "FastGelu", "Gather", "Gelu", "Identity", "Mul", "QuickGelu", "Relu", "Reshape",
    "Sigmoid", "Squeeze", "Sub", "Tanh", "Transpose", "Unsqueeze",
)  # fmt: skip


@dataclass(frozen=True)
class Product:
    node: int  # Its place among the graph's nodes.
    matrix: str
    outputs: int  # The width of its result.
    is_transposed: bool = False
    factor: float = 1


@dataclass
class Layer:
    """The products that read one tensor, as attention's query, key and value do. It is quantised once."""

    input: str
    width: int
    # Whether some of a token's values could be NaN while others are finite.
    may_hold_stray_nan: bool
    lowest: float | None = None  # A bound on the input's values, if the operator that gives them has one.
    products: list[Product] = field(default_factory=list)

    @property
    def size(self) -> int:
        return self.width * sum(product.outputs for product in self.products)


def dense_layers(graph: onnx.GraphProto) -> list[Layer]:
    """Returns the layers in the order in which they run. The graph's constants must have been folded."""
    constants = {each.name: each for each in graph.initializer if each.data_type == onnx.TensorProto.FLOAT}
    doubtful = _may_hold_stray_nan(graph)
    lowest = {node.output[0]: _LOWEST[node.op_type] for node in graph.node if node.op_type in _LOWEST}
    layers: dict[str, Layer] = {}
    for product, width in _products(graph, constants):
        name = graph.node[product.node].input[0]
        layer = Layer(name, width, name in doubtful, lowest.get(name))
        layers.setdefault(name, layer).products.append(product)
    return list(layers.values())


def _products(
    graph: onnx.GraphProto, constants: Mapping[str, onnx.TensorProto]
) -> Iterator[tuple[Product, int]]:
    for place, node in enumerate(graph.node):
        if node.op_type not in ("MatMul", "Gemm") or node.domain or node.input[1] not in constants:
            continue
        attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        sizes, is_transposed = constants[node.input[1]].dims, bool(attributes.get("transB"))
        has_a_term = any(node.input[2:])
        if len(sizes) != 2 or attributes.get("transA") or (has_a_term and attributes.get("beta", 1) != 1):
            continue
        width, outputs = sizes[::-1] if is_transposed else sizes
        if outputs and 0 < width <= _LONGEST_SUM:
            yield Product(place, node.input[1], outputs, is_transposed, attributes.get("alpha", 1)), width


def _may_hold_stray_nan(graph: onnx.GraphProto) -> set[str]:
    constants = {each.name for each in graph.initializer}
    found = {each.name for each in graph.input}
    for node in graph.node:
        is_harmless = node.op_type in _MAKE_NO_NAN or (node.op_type == "Div" and node.input[1] in constants)
        operands = node.input[:1] if node.op_type in ("Gather", "Reshape") else node.input
        if node.op_type not in _SPREAD_NAN and (not is_harmless or found.intersection(operands)):
            found.update(node.output)
    return found
