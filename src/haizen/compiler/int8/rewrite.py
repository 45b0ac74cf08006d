"""Replace a dense layer by ONNX Runtime's integer operators, with a scale for each token.

Every operator works within one token, so no value passes from a row, or a packed text, to another.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

from haizen.compiler.int8 import weights
from haizen.compiler.int8.layers import Layer, Product
from haizen.compiler.int8.scales import TOP, Activation, plan_activation, round_weights
from haizen.compiler.rewrites.transformer.graph import opset_of
from haizen.core.tensors import Array

_CONTRIB = "com.microsoft"
_SMALLEST_SCALE = 1e-30  # That of a token whose values are all zero.


@dataclass
class Patch:
    """What one layer in int8 changes in the graph. Nodes are known by their places in the float32 graph."""

    nodes: dict[int, list[onnx.NodeProto]] = field(default_factory=dict)  # What replaces each product.
    constants: list[onnx.TensorProto] = field(default_factory=list)


def patched(model: onnx.ModelProto, patches: Iterable[Patch]) -> onnx.ModelProto:
    """Returns a copy of the graph with these layers in int8, and without the weights that they replace."""
    result = onnx.ModelProto()
    result.CopyFrom(model)
    graph = result.graph
    steps = [[node] for node in graph.node]
    for patch in patches:
        for place, nodes in patch.nodes.items():
            steps[place] = nodes
        graph.initializer.extend(patch.constants)
    del graph.node[:]
    graph.node.extend(node for nodes in steps for node in nodes)
    read = set(weights.names_read(graph))
    for place in reversed(range(len(graph.initializer))):
        if graph.initializer[place].name not in read:
            del graph.initializer[place]
    if all(each.domain != _CONTRIB for each in result.opset_import):
        result.opset_import.append(helper.make_opsetid(_CONTRIB, 1))
    return result


class LayerWriter:
    """Makes one layer's patch. The graph's weights are in the folder of `file`, which gets the new ones."""

    def __init__(self, model: onnx.ModelProto, layer: Layer, file: Path) -> None:
        self._graph, self._layer, self._file = model.graph, layer, file
        self._opset = opset_of(model)
        self._patch, self._count = Patch(), 0
        self._nodes: list[onnx.NodeProto] = []

    def patch(self, tokens: Array) -> Patch | None:
        """`tokens` are typical rows of the layer's input. Returns None if a weight is not finite."""
        matrices = [self._matrix(product) for product in self._layer.products]
        if not all(np.isfinite(matrix).all() for matrix in matrices):
            return None
        activation = plan_activation(tokens, np.hstack(matrices))
        operands = self._quantised_input(activation, tokens)
        for product, matrix in zip(self._layer.products, matrices, strict=True):
            smoothed = matrix if activation.smoothing is None else matrix / activation.smoothing[:, None]
            self._product(product, smoothed, operands)
            self._patch.nodes[product.node], self._nodes = self._nodes, []
        return self._patch

    def _quantised_input(self, activation: Activation, tokens: Array) -> tuple[str, str, str]:
        """Returns the names of the input in uint8, of its tokens' scales, and of its zero point."""
        node, x = self._node, self._layer.input
        if activation.smoothing is not None:
            x = node("Mul", x, self._constant(activation.smoothing))
        scales = self._token_scales(x, activation, tokens)
        zero_point = self._constant(np.array(activation.zero_point, np.uint8))
        # QuantizeLinear takes its scales along one axis, so the tokens of all rows are put in one list.
        rows = node("Reshape", x, self._integers(-1, self._layer.width))
        listed = node("Reshape", scales, self._integers(-1))
        zero_points = node("Expand", zero_point, node("Shape", listed))
        quantised = node("QuantizeLinear", rows, listed, zero_points, axis=0, domain=_CONTRIB)
        may_be_empty = {"allowzero": 1} if self._opset >= 14 else {}
        return node("Reshape", quantised, node("Shape", x), **may_be_empty), scales, zero_point

    def _token_scales(self, x: str, activation: Activation, tokens: Array) -> str:
        """Returns the least scale for each token at which none of its values is clipped."""
        node, number, zero, lowest = self._node, self._number, activation.zero_point, self._layer.lowest
        bounds = [node("Mul", self._of_each_token("ReduceMax", x), number(1 / (TOP - zero)))]
        # A bound that typical tokens come close to saves the search for each one's lowest value.
        is_tight = lowest and activation.smoothing is None and np.median(tokens.min(axis=1)) < 0.9 * lowest
        if lowest is not None and (is_tight or lowest == 0):
            least = max(-lowest / zero, _SMALLEST_SCALE)
        else:
            bounds.append(node("Mul", self._of_each_token("ReduceMin", x), number(-1 / zero)))
            least = _SMALLEST_SCALE
        if self._layer.may_hold_stray_nan:
            # ReduceMax may overlook a NaN, which would then become a plausible integer. A sum never does.
            bounds.append(node("Mul", self._of_each_token("ReduceSum", x), number(0)))
        return node("Max", *bounds, number(least))

    def _product(self, product: Product, matrix: Array, operands: Sequence[str]) -> None:
        (quantised, token_scales, zero_point), original = operands, self._graph.node[product.node]
        rounded, scales = round_weights(matrix)
        # The operator's own bias goes unused, since it would be multiplied by the tokens' scales.
        inputs = quantised, self._constant(rounded), token_scales, self._constant(scales), zero_point
        result = self._node("MatMulIntegerToFloat", *inputs, domain=_CONTRIB)
        if any(original.input[2:]):  # Gemm's third operand.
            self._node("Add", result, original.input[2])
        self._nodes[-1].output[0] = original.output[0]

    def _matrix(self, product: Product) -> Array:
        tensor = next(each for each in self._graph.initializer if each.name == product.matrix)
        matrix = weights.read(tensor, self._file.parent)
        matrix = matrix.T if product.is_transposed else matrix
        return np.ascontiguousarray(matrix * np.float32(product.factor))

    def _of_each_token(self, reduction: str, x: str) -> str:
        if self._opset >= (13 if reduction == "ReduceSum" else 18):
            return self._node(reduction, x, self._integers(-1))
        return self._node(reduction, x, axes=[-1])

    def _name(self, kind: str) -> str:
        self._count += 1
        return f"{self._layer.input}/int8/{kind}_{self._count}"

    def _node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = self._name(operator)
        self._nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def _constant(self, values: Array) -> str:
        self._patch.constants.append(weights.stored(values, name := self._name("constant"), self._file))
        return name

    def _number(self, value: float) -> str:
        return self._constant(np.array(value, np.float32))

    def _integers(self, *values: int) -> str:
        return self._constant(np.array(values, np.int64))
