"""DL4J's activations. A default here is DL4J's own."""

from collections.abc import Callable
from typing import Any

from haizen.compiler.importers.dl4j.builder import Builder, Value
from haizen.compiler.importers.dl4j.parts import Part
from haizen.core.errors import SetupError

# These activations are also available inside ONNX's recurrent operators. Each gives its operator and
# attributes.
_OPERATORS: dict[str, Callable[[Part], tuple[str, dict[str, Any]]]] = {
    "Identity": lambda part: ("Affine", {"alpha": 1.0, "beta": 0.0}),
    "ReLU": lambda part: ("Relu", {}),
    "Sigmoid": lambda part: ("Sigmoid", {}),
    "TanH": lambda part: ("Tanh", {}),
    "SoftPlus": lambda part: ("Softplus", {}),
    "SoftSign": lambda part: ("Softsign", {}),
    "HardSigmoid": lambda part: ("HardSigmoid", {"alpha": 0.2, "beta": 0.5}),
    "LReLU": lambda part: ("LeakyRelu", {"alpha": float(part.number("alpha", 0.01))}),
    "ELU": lambda part: ("Elu", {"alpha": float(part.number("alpha", 1))}),
}
_OTHERS: dict[str, Callable[[Builder, Value], Value]] = {
    "Identity": lambda graph, x: x,
    "Softmax": lambda graph, x: graph.node("Softmax", x, axis=1),
    "SELU": lambda graph, x: graph.node("Selu", x),
    "ReLU6": lambda graph, x: graph.node("Clip", x, 0, 6),
    "HardTanH": lambda graph, x: graph.node("Clip", x, -1, 1),
    "RectifiedTanh": lambda graph, x: graph.node("Relu", graph.node("Tanh", x)),
    "Cube": lambda graph, x: graph.node("Mul", graph.node("Mul", x, x), x),
    "Swish": lambda graph, x: graph.node("Mul", x, graph.node("Sigmoid", x)),
    "Mish": lambda graph, x: graph.node("Mul", x, graph.node("Tanh", graph.node("Softplus", x))),
}


def activation_of(layer: Part) -> Part:
    if not layer.has("activationFn") and layer.has("activationFunction"):
        raise layer.refusal("activationFunction", ", as versions before 0.7.2 wrote it")
    return layer.part("activationFn", "activation")


def as_an_operator(activation: Part) -> tuple[str, dict[str, Any]]:
    found = activation.entry_in(_OPERATORS)(activation)
    activation.refuse_the_rest()
    return found


def activated(graph: Builder, layer: Part, value: Value, is_an_output: bool = False) -> Value:
    """Applies a layer's activation.

    On more than two axes, softmax is supported only in an output layer, where it is over the channels.
    Elsewhere DL4J's axis depends on its version.
    """
    activation = activation_of(layer)
    if activation.kind == "Softmax" and value.rank > 2 and not is_an_output:
        raise SetupError(f"haizen does not support DL4J's Softmax in {layer.kind}, on {value.rank} axes")
    if activation.kind in _OTHERS:
        activation.refuse_the_rest()
        return _OTHERS[activation.kind](graph, value)
    operator, attributes = as_an_operator(activation)
    return graph.node(operator, value, **attributes)
