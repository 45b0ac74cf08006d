"""Recurrent layers. Each request starts from a zero state, as DL4J's `output` does."""

from typing import Any

import numpy as np

from haizen.compiler.importers.dl4j.activations import activation_of, as_an_operator
from haizen.compiler.importers.dl4j.builder import Builder, Operand, Value, integers
from haizen.compiler.importers.dl4j.parts import Part
from haizen.core.errors import SetupError
from haizen.core.tensors import Array

# DL4J stores cell, forget, output, input; ONNX wants input, output, forget, cell.
_GATES = [3, 2, 1, 0]
# DL4J stores forget, output, input; ONNX wants input, output, forget.
_PEEPHOLES = [2, 1, 0]
_JOINS = {"CONCAT": "Concat", "ADD": "Add", "MUL": "Mul", "AVERAGE": "Mean"}


def _attributes(layer: Part, *activations: Part) -> dict[str, Any]:
    try:
        operators = [as_an_operator(activation) for activation in activations]
    except SetupError as error:
        raise SetupError(f"{error} in {layer.kind}") from None
    attributes = {"hidden_size": layer.size("nout"), "activations": [name for name, _ in operators]}
    for key in ("alpha", "beta"):
        if values := [given[key] for _, given in operators if key in given]:
            attributes[f"activation_{key}"] = values
    return attributes


def _over_time(graph: Builder, operator: str, x: Value, *weights: Operand, **attributes: Any) -> Value:
    steps = graph.node(operator, graph.node("Transpose", x, perm=[2, 0, 1]), *weights, **attributes)
    return graph.node("Transpose", graph.node("Squeeze", steps, integers(1)), perm=[1, 2, 0])


def _two_biases(bias: Array) -> Array:
    """Adds a zero bias for the state, since ONNX wants one bias for the input and one for the state."""
    return np.concatenate([bias, np.zeros_like(bias)])[None]


def lstm(graph: Builder, layer: Part, x: Value, direction: str = "forward") -> Value:
    size, peepholes = layer.size("nout"), 3 * (layer.kind == "GravesLSTM")

    def regated(rows: Array) -> Array:
        return rows.reshape(4, size, -1)[_GATES].reshape(4 * size, -1)

    # A matrix in Fortran order is its transpose in C order.
    from_input, from_state = graph.take(4 * size, layer.size("nin")), graph.take(4 * size + peepholes, size)
    weights: list[Operand] = [regated(from_input)[None], regated(from_state[: 4 * size])[None]]
    weights.append(_two_biases(regated(graph.take(4 * size)).ravel()))
    if peepholes:
        weights += ["", "", "", from_state[4 * size :][_PEEPHOLES].reshape(1, -1)]
    gate = Part(layer.get("gateActivationFn", {"Sigmoid": {}}), "activation")
    attributes = _attributes(layer, gate, activation_of(layer), activation_of(layer))
    return _over_time(graph, "LSTM", x, *weights, direction=direction, **attributes)


def simple_rnn(graph: Builder, layer: Part, x: Value, direction: str = "forward") -> Value:
    layer.one_of("hasLayerNorm", False)
    layer.one_of("useBias", True)
    size = layer.size("nout")
    weights = graph.take(1, size, layer.size("nin")), graph.take(1, size, size), _two_biases(graph.take(size))
    return _over_time(
        graph, "RNN", x, *weights, direction=direction, **_attributes(layer, activation_of(layer))
    )


RECURRENT = {"LSTM": lstm, "GravesLSTM": lstm, "SimpleRnn": simple_rnn}


def bidirectional(graph: Builder, layer: Part, x: Value) -> Value:
    halves = []
    for key, direction in (("fwd", "forward"), ("bwd", "reverse")):
        half = layer.part(key, "layer")
        if half.kind not in RECURRENT:
            raise SetupError(f"haizen does not support DL4J's {half.kind} inside Bidirectional")
        halves.append(RECURRENT[half.kind](graph, half, x, direction))
        half.refuse_the_rest()
    join = _JOINS[layer.one_of("mode", *_JOINS)]
    return graph.node(join, *halves, axis=1) if join == "Concat" else graph.node(join, *halves)


def last_step(graph: Builder, part: Part, x: Value) -> Value:
    x.expect(3, part)
    return graph.node("Gather", x, np.array(-1, np.int64), axis=2, rank=2)
