"""Layers that slide over pictures or sequences."""

from typing import Any

import numpy as np

from haizen.compiler.importers.dl4j.activations import activated
from haizen.compiler.importers.dl4j.builder import Builder, Value, integers
from haizen.compiler.importers.dl4j.parts import Part
from haizen.core.tensors import Array

_REDUCTIONS = {"MAX": "ReduceMax", "AVG": "ReduceMean"}
_END = 2**31 - 1


def _window(graph: Builder, layer: Part, x: Value) -> tuple[Value, dict[str, Any]]:
    """Returns the input, guarded where needed, and the window attributes of a convolution or pooling."""
    axes = x.rank - 2
    kernel, strides = layer.sizes("kernelSize", axes), layer.sizes("stride", axes)
    dilations, padding = layer.sizes("dilation", axes, 1), layer.sizes("padding", axes, least=0)
    for key, neutral in (("kernelSize", 1), ("padding", 0)):
        if layer.get(key)[axes:] not in ([], [neutral]):
            raise layer.refusal(key)
    reach = [(size - 1) * step for size, step in zip(kernel, dilations, strict=True)]
    attributes: dict[str, Any] = {"kernel_shape": kernel, "strides": strides, "pads": padding * 2}
    attributes |= {"dilations": dilations} if max(dilations) > 1 else {}
    causal = ["Causal"] * (layer.kind == "Convolution1DLayer")
    mode = layer.one_of("convolutionMode", "Truncate", "Strict", "Same", *causal)
    if mode == "Causal":
        attributes["pads"] = [*reach, 0]
    elif mode == "Strict" and max(strides) > 1:
        spare = integers(*padding) * 2 - reach - 1
        left_over = graph.node(
            "Mod", graph.node("Add", graph.sizes_of(x, 2, x.rank), spare), integers(*strides)
        )
        x = graph.only_if_zero(x, left_over, "in Strict mode, the strides must fit the input exactly")
    elif mode == "Same" and (max(strides) == 1 or (max(kernel) == 1 and max(strides) == 2)):
        attributes["pads"] = [size // 2 for size in reach] + [size - size // 2 for size in reach]
    elif mode == "Same":
        # The padding now depends on the input's size, and is negative where a stride passes the kernel.
        if max(dilations) > 1 or any(stride > size for stride, size in zip(strides, kernel, strict=True)):
            raise layer.refusal("stride", f", the kernel {kernel} and the dilation {dilations} in Same mode")
        attributes = {"kernel_shape": kernel, "strides": strides, "auto_pad": "SAME_UPPER"}
    return x, attributes


def _bias(graph: Builder, layer: Part) -> list[Array]:
    """Takes the layer's bias, if it has one. A convolution stores its bias before its weights."""
    return [graph.take(layer.size("nout"))] if layer.one_of("hasBias", True, False) else []


def convolution(graph: Builder, layer: Part, x: Value) -> Value:
    x, window = _window(graph, layer, x)
    bias = _bias(graph, layer)
    weights = graph.take(layer.size("nout"), layer.size("nin"), *window["kernel_shape"])
    return activated(graph, layer, graph.node("Conv", x, weights, *bias, **window))


def depthwise(graph: Builder, layer: Part, x: Value) -> Value:
    x, window = _window(graph, layer, x)
    channels, kernel = layer.size("nin"), window["kernel_shape"]
    if layer.size("nout") != channels * layer.size("depthMultiplier", 1):
        raise layer.refusal("nout", ", which is not nin times depthMultiplier")
    bias = _bias(graph, layer)
    weights = graph.take(*kernel, 1, layer.size("nout")).transpose(3, 2, 0, 1)
    return activated(graph, layer, graph.node("Conv", x, weights, *bias, group=channels, **window))


def separable(graph: Builder, layer: Part, x: Value) -> Value:
    x, window = _window(graph, layer, x)
    channels, multiplier, kernel = layer.size("nin"), layer.size("depthMultiplier", 1), window["kernel_shape"]
    bias = _bias(graph, layer)
    per_channel = graph.take(multiplier, channels, *kernel).swapaxes(0, 1).reshape(-1, 1, *kernel)
    across = graph.take(layer.size("nout"), channels * multiplier, 1, 1)
    x = graph.node("Conv", x, per_channel, group=channels, **window)
    return activated(graph, layer, graph.node("Conv", x, across, *bias))


def pooling(graph: Builder, layer: Part, x: Value) -> Value:
    x, window = _window(graph, layer, x)
    if layer.one_of("poolingType", "MAX", "AVG") == "MAX":
        return graph.node("MaxPool", x, **window)
    if "dilations" in window:
        raise layer.refusal("dilation", " and poolingType=AVG")
    # Versions up to 1.0.0-beta4 lack the option, and count the padding.
    counts_padding = layer.one_of("avgPoolIncludePadInDivisor", True, False)
    return graph.node("AveragePool", x, count_include_pad=int(counts_padding), **window)


def global_pooling(graph: Builder, layer: Part, x: Value) -> Value:
    x.expect(max(x.rank, 3), layer)
    axes = layer.one_of("poolingDimensions", list(range(2, x.rank)))
    keeps = int(not layer.one_of("collapseDimensions", True, False))
    options: dict[str, Any] = {"keepdims": keeps, "rank": x.rank if keeps else 2}
    if (kind := layer.one_of("poolingType", *_REDUCTIONS, "SUM", "PNORM")) in _REDUCTIONS:
        return graph.node(_REDUCTIONS[kind], x, axes=axes, **options)
    if kind == "SUM":
        return graph.node("ReduceSum", x, integers(*axes), **options)
    power = layer.size("pnorm")
    total = graph.node(
        "ReduceSum", graph.node("Pow", graph.node("Abs", x), power), integers(*axes), **options
    )
    return graph.node("Pow", total, 1 / power)


def zero_padding(graph: Builder, layer: Part, x: Value) -> Value:
    edges = layer.sizes("padding", 2 * (x.rank - 2), least=0)  # Top, bottom, left, right.
    return graph.node("Pad", x, integers(0, 0, *edges[::2], 0, 0, *edges[1::2]))


def cropping(graph: Builder, layer: Part, x: Value) -> Value:
    edges = layer.sizes("cropping", 2 * (x.rank - 2), least=0)
    ends = integers(*(-edge or _END for edge in edges[1::2]))
    return graph.node("Slice", x, integers(*edges[::2]), ends, integers(*range(2, x.rank)))


def upsampling(graph: Builder, layer: Part, x: Value) -> Value:
    scales = np.array([1, 1, *layer.sizes("size", 2)], np.float32)
    return graph.node("Resize", x, "", scales, mode="nearest", coordinate_transformation_mode="half_pixel")
