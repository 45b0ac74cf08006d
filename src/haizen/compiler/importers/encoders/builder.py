"""Appends the layers that all transformer encoders share to an ONNX graph.

Each layer is written in the form that ONNX Runtime and OpenVINO recognise and fuse, and in operators that
`compiler.independence` has rules for. Hidden states are always [rows, tokens, width].
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper

from haizen.compiler.importers.encoders.architecture import Activation, Settings
from haizen.compiler.importers.encoders.checkpoint import Checkpoint
from haizen.core.tensors import Array

_OPSET = 18
Shape = Sequence[int | str]


class Output(NamedTuple):
    tensor: str
    shape: Shape


class Builder:
    """Its methods take and return the names of tensors."""

    def __init__(self, weights: Checkpoint, settings: Settings) -> None:
        self.weights, self.settings, self.width = weights, settings, settings.hidden_size
        # Weights go straight into the model, because `helper.make_graph` and `make_model` each copy them all.
        self._model = onnx.ModelProto(ir_version=8, opset_import=[helper.make_opsetid("", _OPSET)])
        self._graph = self._model.graph
        self._graph.name = "encoder"

    def input(self, name: str, element_type: int, shape: Shape) -> str:
        self._graph.input.append(helper.make_tensor_value_info(name, element_type, shape))
        return name

    def finish(self, outputs: Mapping[str, Output]) -> onnx.ModelProto:
        names = {tensor: name for name, (tensor, _) in outputs.items()}
        for node in self._graph.node:
            node.input[:] = [names.get(tensor, tensor) for tensor in node.input]
            node.output[:] = [names.get(tensor, tensor) for tensor in node.output]
        for name, (_, shape) in outputs.items():
            self._graph.output.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape))
        return self._model

    def node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"{operator}_{len(self._graph.node)}"
        self._graph.node.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def constant(self, values: Array, name: str = "") -> str:
        name = name or f"constant_{len(self._graph.initializer)}"
        element_type = helper.np_dtype_to_tensor_dtype(values.dtype)
        tensor = self._graph.initializer.add(name=name, data_type=element_type, dims=values.shape)
        tensor.raw_data = values.tobytes()
        return name

    def integers(self, values: Any) -> str:
        return self.constant(np.array(values, np.int64))

    def number(self, value: float) -> str:
        return self.constant(np.array(value, np.float32))

    def weight(self, name: str, *shape: int) -> str:
        return self.constant(self.weights.read(name, *shape), name)

    def linear(
        self, x: str, name: str, sizes: tuple[int, int] | None = None, scale: Any = 1, has_bias: bool = True
    ) -> str:
        """`sizes` are the widths in and out. `scale` multiplies the result, by way of the weights."""
        before, after = sizes or (self.width, self.width)
        matrix = self.weights.read(f"{name}.weight", after, before).T * scale
        return self.affine(
            x, name, matrix, self.weights.read(f"{name}.bias", after) * scale if has_bias else None
        )

    def affine(self, x: str, name: str, matrix: Array, bias: Array | None) -> str:
        x = self.node("MatMul", x, self.constant(matrix, f"{name}.weight"))
        return x if bias is None else self.node("Add", x, self.constant(bias, f"{name}.bias"))

    def norm(self, x: str, name: str) -> str:
        scale, bias = (self.weight(f"{name}.{part}", self.width) for part in ("weight", "bias"))
        return self.node("LayerNormalization", x, scale, bias, axis=-1, epsilon=self.settings.layer_norm_eps)

    def activation(self, x: str, kind: Activation) -> str:
        node, number = self.node, self.number
        match kind:
            case "gelu" | "gelu_python":
                gate = node("Erf", node("Div", x, number(math.sqrt(2))))
            case "gelu_new" | "gelu_fast" | "gelu_pytorch_tanh":
                cubic = node("Add", x, node("Mul", node("Pow", x, number(3)), number(0.044715)))
                gate = node("Tanh", node("Mul", cubic, number(math.sqrt(2 / math.pi))))
            case "quick_gelu":
                return node("Mul", x, node("Sigmoid", node("Mul", x, number(1.702))))
            case "silu" | "swish":
                return node("Mul", x, node("Sigmoid", x))
            case "relu" | "tanh":
                return node(kind.capitalize(), x)
            case "linear":
                return x
        return node("Mul", node("Mul", x, number(0.5)), node("Add", gate, number(1)))

    def attention(self, asking: str, x: str, names: Sequence[str], bias: str | None) -> str:
        """Returns what the tokens of `asking` gather from those of `x`, before the output projection.

        `names` are those of the query, key and value layers. `bias` is added to the scores, which are
        [rows, heads, tokens of `asking`, tokens of `x`].
        """
        heads, has_bias = self.settings.num_attention_heads, self.settings.qkv_bias
        by_head = self.integers([0, 0, heads, self.width // heads])

        def project(source: str, name: str, order: list[int], scale: float = 1) -> str:
            projected = self.linear(source, name, scale=scale, has_bias=has_bias)
            return self.node("Transpose", self.node("Reshape", projected, by_head), perm=order)

        queries = project(asking, names[0], [0, 2, 1, 3], scale=(self.width // heads) ** -0.5)
        scores = self.node("MatMul", queries, project(x, names[1], [0, 2, 3, 1]))
        shares = self.node("Softmax", self.node("Add", scores, bias) if bias else scores, axis=-1)
        gathered = self.node("MatMul", shares, project(x, names[2], [0, 2, 1, 3]))
        by_token = self.node("Transpose", gathered, perm=[0, 2, 1, 3])
        return self.node("Reshape", by_token, self.integers([0, 0, self.width]))

    def feed_forward(self, x: str, up: str, down: str, inner: int, scale: Any = 1) -> str:
        x = self.activation(self.linear(x, up, (self.width, inner)), self.settings.hidden_act)
        return self.linear(x, down, (inner, self.width), scale)

    def pick(self, x: str, places: str) -> str:
        """Keeps only the tokens at `places`, a list of indices."""
        return self.node("Gather", x, places, axis=1)

    def as_rows(self, x: str) -> str:
        """Returns picked tokens as [tokens of all rows, width]."""
        return self.node("Reshape", x, self.integers([-1, self.width]))
