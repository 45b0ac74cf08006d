"""DL4J networks with random weights, and what NumPy makes of them. Nothing here uses ONNX or the importer."""

import itertools
import json
import zipfile
from typing import NamedTuple

import numpy as np

from haizen.modalities.tensor.nd4j import write_nd4j

RANDOM = np.random.default_rng(0)
ACTIVATIONS = {
    "Identity": lambda x: x,
    "ReLU": lambda x: np.maximum(x, 0),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "TanH": np.tanh,
    "SoftPlus": lambda x: np.log1p(np.exp(x)),
    "SoftSign": lambda x: x / (1 + abs(x)),
    "HardSigmoid": lambda x: np.clip(0.2 * x + 0.5, 0, 1),
    "LReLU": lambda x: np.where(x > 0, x, 0.01 * x),
    "ELU": lambda x: np.where(x > 0, x, np.expm1(x)),
    "SELU": lambda x: 1.0507009873554805 * np.where(x > 0, x, 1.6732632423543772 * np.expm1(x)),
    "ReLU6": lambda x: np.clip(x, 0, 6),
    "HardTanH": lambda x: np.clip(x, -1, 1),
    "RectifiedTanh": lambda x: np.maximum(np.tanh(x), 0),
    "Cube": lambda x: x**3,
    "Swish": lambda x: x / (1 + np.exp(-x)),
    "Mish": lambda x: x * np.tanh(np.log1p(np.exp(x))),
    "Softmax": lambda x: np.exp(x) / np.exp(x).sum(1, keepdims=True),
}


class Layer(NamedTuple):
    config: dict
    stored: list  # Flat arrays, as they stand in coefficients.bin.
    forward: object

    def but(self, **options):
        return self._replace(config=self.config | options)


def noise(*shape):
    return RANDOM.normal(0, 0.5, shape).astype(np.float32)


def of_class(kind, package="layers", **options):
    return {"@class": f"org.deeplearning4j.nn.conf.{package}.{kind}", **options}


def activation(name, **options):
    return {"@class": f"org.nd4j.linalg.activations.impl.Activation{name}", **options}


def plain(kind, forward=None, **options):
    return Layer(of_class(kind, **options), [], forward)


def dense(nin, nout, act="TanH", kind="DenseLayer", has_bias=True):
    weights, bias = noise(nin, nout), noise(nout) * has_bias
    config = of_class(kind, nin=nin, nout=nout, hasBias=has_bias, activationFn=activation(act))

    def forward(x):
        return ACTIVATIONS[act](np.moveaxis(np.moveaxis(x, 1, -1) @ weights + bias, -1, 1))

    return Layer(config, [weights.ravel("F"), *[bias] * has_bias], forward)


def window(kernel, stride=(1, 1), padding=(0, 0), dilation=(1, 1), mode="Truncate"):
    sizes = {"kernelSize": kernel, "stride": stride, "padding": padding, "dilation": dilation}
    return {key: list(value) for key, value in sizes.items()} | {"convolutionMode": mode}


def patches(x, window):
    """[batch, channels, height, width, kernel's height, kernel's width], with NaN for the padding."""
    if x.ndim == 3:
        return patches(x[..., None], window)[:, :, :, 0]
    edges, counts = [(0, 0), (0, 0)], []
    keys = ("kernelSize", "stride", "padding", "dilation")
    for size, kernel, stride, padding, dilation in zip(x.shape[2:], *map(window.get, keys), strict=True):
        reach = (kernel - 1) * dilation + 1
        if window["convolutionMode"] in ("Same", "Causal"):
            counts.append(-(-size // stride))
            needed = (counts[-1] - 1) * stride + reach - size
            padding = reach - 1 if window["convolutionMode"] == "Causal" else int(needed / 2)
        else:
            counts.append((size + 2 * padding - reach) // stride + 1)
        edges.append((padding, padding + reach))
    padded = np.pad(x, edges, constant_values=np.nan)
    found = np.empty((*x.shape[:2], *counts, *window["kernelSize"]))
    (down, across), (tall, wide) = window["stride"], window["dilation"]
    for row, column, i, j in itertools.product(*map(range, found.shape[2:])):
        found[:, :, row, column, i, j] = padded[:, :, row * down + i * tall, column * across + j * wide]
    return found


def _biased(x, bias):
    return np.tanh(x + bias.reshape(-1, *[1] * (x.ndim - 2)))


def _convolving(kind, nin, nout, window, **options):
    return of_class(kind, nin=nin, nout=nout, activationFn=activation("TanH"), **window, **options)


def convolution(nin, nout, window, kind="ConvolutionLayer", has_bias=True):
    weights, bias = noise(nout, nin, *window["kernelSize"]), noise(nout) * has_bias

    def forward(x):
        return _biased(np.einsum("bc...ij,ocij->bo...", np.nan_to_num(patches(x, window)), weights), bias)

    config = _convolving(kind, nin, nout, window, hasBias=has_bias)
    return Layer(config, [*[bias] * has_bias, weights.ravel()], forward)


def _per_channel(x, window, weights):
    """The weights are [kernel's height, kernel's width, channels, multiplier]."""
    spread = np.einsum("bchwij,ijcm->bcmhw", np.nan_to_num(patches(x, window)), weights)
    return spread.reshape(len(x), -1, *spread.shape[3:])


def depthwise(nin, multiplier, window):
    weights, bias = noise(*window["kernelSize"], nin, multiplier), noise(nin * multiplier)
    config = _convolving("DepthwiseConvolution2D", nin, len(bias), window, depthMultiplier=multiplier)
    return Layer(config, [bias, weights.ravel()], lambda x: _biased(_per_channel(x, window, weights), bias))


def separable(nin, multiplier, nout, window):
    first, second = noise(multiplier, nin, *window["kernelSize"]), noise(nout, nin * multiplier)
    bias = noise(nout)

    def forward(x):
        spread = _per_channel(x, window, first.transpose(2, 3, 1, 0))
        return _biased(np.einsum("bchw,oc->bohw", spread, second), bias)

    config = _convolving("SeparableConvolution2D", nin, nout, window, depthMultiplier=multiplier)
    return Layer(config, [bias, first.ravel(), second.ravel()], forward)


def pooling(how, window, kind="SubsamplingLayer", **options):
    def forward(x):
        found = patches(x, window)
        if how == "AVG" and options.get("avgPoolIncludePadInDivisor", True):
            found = np.nan_to_num(found)
        return (np.nanmax if how == "MAX" else np.nanmean)(found, axis=(-2, -1))

    return plain(kind, forward, poolingType=how, **window, **options)


def batch_norm(size, **options):
    """It is given an activation, which DL4J does not apply."""
    mean, deviation = noise(size), np.exp(noise(size))
    is_locked = options.get("lockGammaBeta", False)
    gamma, beta = (np.ones(size), np.zeros(size)) if is_locked else (noise(size), noise(size))
    spread = np.log10(deviation) if options.get("useLogStd") else deviation**2

    def forward(x):
        scaled = (np.moveaxis(x, 1, -1) - mean) / np.sqrt(deviation**2 + 0.01)
        return np.moveaxis(scaled * gamma + beta, -1, 1)

    config = of_class("BatchNormalization", nin=size, nout=size, eps=0.01, activationFn=activation("ReLU"))
    return Layer(config | options, [*[gamma, beta] * (not is_locked), mean, spread], forward)


def _over_time(step, x, size):
    state, outputs = [np.zeros((len(x), size))] * 2, []
    for time in range(x.shape[2]):
        state = step(x[:, :, time], *state)
        outputs.append(state[0])
    return np.stack(outputs, 2)


def lstm(nin, size, kind="LSTM", act="TanH", gate="Sigmoid"):
    peepholes = 3 * (kind == "GravesLSTM")
    weights, recurrent, bias = noise(nin, 4 * size), noise(size, 4 * size + peepholes), noise(4 * size)
    to_forget, to_output, to_input = recurrent[:, 4 * size :].T if peepholes else (0, 0, 0)
    squash, gated = ACTIVATIONS[act], ACTIVATIONS[gate]

    def step(x, hidden, cell):
        new, forget, output, admit = np.split(x @ weights + hidden @ recurrent[:, : 4 * size] + bias, 4, 1)
        cell = gated(forget + cell * to_forget) * cell + gated(admit + cell * to_input) * squash(new)
        return gated(output + cell * to_output) * squash(cell), cell

    config = of_class(
        kind, nin=nin, nout=size, activationFn=activation(act), gateActivationFn=activation(gate)
    )
    return Layer(
        config, [weights.ravel("F"), recurrent.ravel("F"), bias], lambda x: _over_time(step, x, size)
    )


def simple_rnn(nin, size, act="TanH"):
    weights, recurrent, bias = noise(nin, size), noise(size, size), noise(size)

    def step(x, hidden, _):
        return ACTIVATIONS[act](x @ weights + hidden @ recurrent + bias), None

    config = of_class("SimpleRnn", nin=nin, nout=size, activationFn=activation(act))
    return Layer(
        config, [weights.ravel("F"), recurrent.ravel("F"), bias], lambda x: _over_time(step, x, size)
    )


def bidirectional(ahead, back, mode, join):
    config = of_class("Bidirectional", fwd=ahead.config, bwd=back.config, mode=mode)
    return Layer(
        config,
        ahead.stored + back.stored,
        lambda x: join(ahead.forward(x), back.forward(x[..., ::-1])[..., ::-1]),
    )


def preprocessor(kind, picture=None):
    sizes = dict(zip(("numChannels", "inputHeight", "inputWidth"), picture, strict=True)) if picture else {}
    return of_class(f"{kind}PreProcessor", "preprocessor", **sizes)


def vertex(kind, forward=None, **options):
    return Layer(of_class(kind, "graph", **options), [], forward)


def through(layers, x):
    for layer in layers:
        x = layer.forward(x)
    return x


def sequential(layers, preprocessors=None):
    """The configuration and the coefficients."""
    config = {
        "confs": [{"layer": layer.config} for layer in layers],
        "inputPreProcessors": preprocessors or {},
    }
    return config, _row(layers)


def graph(inputs, vertices, outputs, order, stores_order=True):
    """`vertices` maps a name to a layer or vertex and the names that it reads."""
    config = {"networkInputs": inputs, "networkOutputs": outputs, "vertices": {}, "vertexInputs": {}}
    for name, (part, *reads) in vertices.items():
        as_a_vertex = of_class("LayerVertex", "graph", layerConf={"layer": part.config})
        config["vertices"][name] = part.config if ".graph." in part.config["@class"] else as_a_vertex
        config["vertexInputs"][name] = reads
    config["topologicalOrderStr"] = inputs + order if stores_order else None
    return config, _row([vertices[name][0] for name in order])


def _row(layers):
    return np.concatenate([np.zeros(0), *(each for layer in layers for each in layer.stored)]).astype("f")[
        None
    ]


def save(path, config, coefficients, **others):
    """`others` are more members, by their names without ".bin"."""
    members = {"coefficients": coefficients, **others}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("configuration.json", config if isinstance(config, str) else json.dumps(config))
        for name, data in members.items():
            archive.writestr(f"{name}.bin", data if isinstance(data, bytes) else write_nd4j(data))
    return path
