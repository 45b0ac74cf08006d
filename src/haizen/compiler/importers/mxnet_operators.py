"""MXNet's operators, as ONNX nodes. A default here is MXNet's own, which is often not ONNX's."""

import ast
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from haizen.core.tensors import Array, Tensors


class Unsupported(Exception):
    """Raised for an unsupported setting of a supported operator."""


@dataclass(frozen=True)
class Layer:
    name: str
    inputs: list[str]
    settings: Mapping[str, str]

    def get(self, key: str, default: Any) -> Any:
        """Returns a setting, parsed from the text in which MXNet stores every value."""
        text = str(self.settings.get(key, "None")).strip()
        if isinstance(default, str):
            return default if text == "None" else text
        value = ast.literal_eval({"true": "True", "false": "False"}.get(text, text).replace("L", ""))
        return default if value in (None, (), []) else value

    def one_of(self, key: str, *allowed: Any) -> Any:
        """Returns a setting, which must be one of `allowed`. The first of those is the default."""
        if (value := self.get(key, allowed[0])) not in allowed:
            raise Unsupported(f"{key}={value}")
        return value

    def pair(self, key: str, default: int) -> list[int]:
        value = self.get(key, (default, default))
        if isinstance(value, int) or len(value) != 2:
            raise Unsupported(f"{key}={value}")
        return list(value)


class Builder:
    def __init__(self, weights: Tensors) -> None:
        self.weights = weights
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"{operator}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def constant(self, values: Array | float, dtype: str = "float32") -> str:
        name = f"constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.array(values, dtype), name))
        return name


def _convolution(graph: Builder, layer: Layer) -> str:
    layer.one_of("layout", "NCHW")
    return graph.node(
        "Conv",
        *layer.inputs[: 2 if layer.get("no_bias", False) else 3],
        kernel_shape=layer.pair("kernel", 1),
        strides=layer.pair("stride", 1),
        dilations=layer.pair("dilate", 1),
        pads=layer.pair("pad", 0) * 2,
        group=layer.get("num_group", 1),
    )


def _batch_norm(graph: Builder, layer: Layer) -> str:
    layer.one_of("axis", 1)
    x, gamma, beta, *statistics = layer.inputs
    # Files from before MXNet 0.9 do not list these.
    statistics = statistics or [f"{layer.name}_moving_mean", f"{layer.name}_moving_var"]
    if layer.get("fix_gamma", True):
        gamma = graph.constant(np.ones_like(graph.weights[beta]))
    return graph.node(
        "BatchNormalization", x, gamma, beta, *statistics, epsilon=float(layer.get("eps", 1e-3))
    )


def _pooling(graph: Builder, layer: Layer) -> str:
    layer.one_of("layout", "NCHW")
    is_max = layer.one_of("pool_type", "max", "avg") == "max"
    operator = "MaxPool" if is_max else "AveragePool"
    if layer.get("global_pool", False):
        return graph.node(f"Global{operator}", layer.inputs[0])
    kernel, strides, pads = layer.pair("kernel", 1), layer.pair("stride", 1), layer.pair("pad", 0)
    rounds_up = layer.one_of("pooling_convention", "valid", "full") == "full"
    counts_padding = not is_max and any(pads) and bool(layer.get("count_include_pad", True))
    # MXNet and ONNX differ on a last window that hangs over the padding or starts in it.
    if rounds_up and (
        counts_padding or any(s > k - p for s, k, p in zip(strides, kernel, pads, strict=True))
    ):
        raise Unsupported(f"pooling_convention=full with kernel={kernel}, stride={strides} and pad={pads}")
    settings = {"kernel_shape": kernel, "strides": strides, "pads": pads * 2, "ceil_mode": int(rounds_up)}
    return graph.node(
        operator, layer.inputs[0], **settings, **({"count_include_pad": 1} if counts_padding else {})
    )


def _fully_connected(graph: Builder, layer: Layer) -> str:
    layer.one_of("flatten", True)
    rest = layer.inputs[1 : 2 if layer.get("no_bias", False) else 3]
    return graph.node("Gemm", graph.node("Flatten", layer.inputs[0]), *rest, transB=1)


def _activation(graph: Builder, layer: Layer) -> str:
    operators = {"relu": "Relu", "sigmoid": "Sigmoid", "tanh": "Tanh", "softrelu": "Softplus"}
    return graph.node(operators[layer.one_of("act_type", *operators)], layer.inputs[0])


def _leaky_relu(graph: Builder, layer: Layer) -> str:
    operator = "LeakyRelu" if layer.one_of("act_type", "leaky", "elu") == "leaky" else "Elu"
    return graph.node(operator, layer.inputs[0], alpha=float(layer.get("slope", 0.25)))


def _softmax_output(graph: Builder, layer: Layer) -> str:
    for key, usual in (("multi_output", False), ("preserve_shape", False), ("mode", "instance")):
        layer.one_of(key, usual)
    return graph.node("Softmax", graph.node("Flatten", layer.inputs[0]))


def _softmax(graph: Builder, layer: Layer) -> str:
    layer.one_of("temperature", 1)
    layer.one_of("use_length", False)
    return graph.node("Softmax", layer.inputs[0], axis=layer.get("axis", -1))


def _reshape(graph: Builder, layer: Layer) -> str:
    layer.one_of("reverse", False)
    if min(shape := layer.get("shape", (-2,))) < -1:
        raise Unsupported(f"shape={layer.get('shape', None)}")
    return graph.node("Reshape", layer.inputs[0], graph.constant(shape, "int64"))


def _clip(graph: Builder, layer: Layer) -> str:
    return graph.node("Clip", layer.inputs[0], *(graph.constant(layer.get(k, 0)) for k in ("a_min", "a_max")))


def _unchanged(graph: Builder, layer: Layer) -> str:
    layer.one_of("mode", "training")  # This is Dropout's setting.
    layer.one_of("dtype", "float32", "float16")  # Casts surround a model that was trained in float16.
    return layer.inputs[0]


Convert = Callable[[Builder, Layer], str]


def _plain(operator: str) -> Convert:
    return lambda graph, layer: graph.node(operator, *layer.inputs)


def _with_a_scalar(operator: str) -> Convert:
    return lambda graph, layer: graph.node(operator, layer.inputs[0], graph.constant(layer.get("scalar", 1)))


def _sum(graph: Builder, layer: Layer) -> str:
    return functools.reduce(functools.partial(graph.node, "Add"), layer.inputs)


_BY_NAMES: dict[str, Convert] = {
    "Convolution Convolution_v1": _convolution,
    "BatchNorm BatchNorm_v1 CuDNNBatchNorm": _batch_norm,
    "Pooling": _pooling,
    "FullyConnected": _fully_connected,
    "Activation": _activation,
    "LeakyReLU": _leaky_relu,
    "SoftmaxOutput Softmax SoftmaxActivation": _softmax_output,
    "softmax": _softmax,
    "Reshape reshape": _reshape,
    "clip": _clip,
    "Dropout Cast cast _copy identity BlockGrad": _unchanged,
    "Concat concat": lambda graph, layer: graph.node("Concat", *layer.inputs, axis=layer.get("dim", 1)),
    "elemwise_add broadcast_add _Plus _plus add_n ElementWiseSum": _sum,
    "elemwise_mul broadcast_mul _Mul _mul": _plain("Mul"),
    "elemwise_sub broadcast_sub _Minus _minus": _plain("Sub"),
    "Flatten flatten": _plain("Flatten"),
    "relu": _plain("Relu"),
    "sigmoid": _plain("Sigmoid"),
    "_plus_scalar _PlusScalar": _with_a_scalar("Add"),
    "_minus_scalar _MinusScalar": _with_a_scalar("Sub"),
    "_mul_scalar _MulScalar": _with_a_scalar("Mul"),
    "_div_scalar _DivScalar": _with_a_scalar("Div"),
}
OPERATORS = {name: convert for names, convert in _BY_NAMES.items() for name in names.split()}
# The second input of these operators is the training label, which inference ignores.
TAKE_A_LABEL = ("SoftmaxOutput", "Softmax")
