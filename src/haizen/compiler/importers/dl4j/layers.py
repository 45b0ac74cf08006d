"""The table of supported layers, and the builders of the dense and batch-norm ones."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from haizen.compiler.importers.dl4j import recurrent, spatial
from haizen.compiler.importers.dl4j.activations import activated
from haizen.compiler.importers.dl4j.builder import Builder, Value
from haizen.compiler.importers.dl4j.parts import Part

# The key under which each wrapper holds its layer.
WRAPPERS = {"FrozenLayer": "layer", "FrozenLayerWithBackprop": "underlying", "LastTimeStep": "underlying"}


class Layer(NamedTuple):
    build: Callable[[Builder, Part, Value], Value]
    rank: int | None = None  # The rank that its input must have, or None for any.
    has_weights: bool = False


def build_layer(graph: Builder, layer: Part, x: Value) -> Value:
    if layer.kind in WRAPPERS:
        x = build_layer(graph, layer.part(WRAPPERS[layer.kind], "layer"), x)
        x = recurrent.last_step(graph, layer, x) if layer.kind == "LastTimeStep" else x
    else:
        build, rank, _ = layer.entry_in(LAYERS)
        x.expect(rank or x.rank, layer)
        x = build(graph, layer, x)
    layer.refuse_the_rest()
    return x


def _dense(graph: Builder, layer: Part, x: Value) -> Value:
    """Builds a dense or output layer. On a sequence, it is applied to each time step."""
    layer.one_of("hasLayerNorm", False)
    weights = graph.take(layer.size("nout"), layer.size("nin"))  # Stored as [nin, nout], in Fortran order.
    bias = [graph.take(layer.size("nout"))] if layer.one_of("hasBias", True, False) else []
    if x.rank == 2:
        return _loss(graph, layer, graph.node("Gemm", x, weights, *bias, transB=1))
    return _loss(graph, layer, graph.node("Conv", x, weights[:, :, None], *bias))


def _loss(graph: Builder, layer: Part, x: Value) -> Value:
    return activated(graph, layer, x, is_an_output=True)


def _batch_norm(graph: Builder, layer: Part, x: Value) -> Value:
    """Builds a batch norm. DL4J stores an activation for this layer, but never applies it."""
    size = layer.size("nout")
    if layer.one_of("lockGammaBeta", False, True):
        scale, shift = np.full(size, layer.one_of("gamma", 1.0)), np.full(size, layer.one_of("beta", 0.0))
    else:
        scale, shift = graph.take(size), graph.take(size)
    mean, variance = graph.take(size), graph.take(size)
    if layer.one_of("useLogStd", False, True):
        variance = 100 ** variance.astype(
            np.float64
        )  # What is stored is the deviation's logarithm to base 10.
    epsilon = float(layer.number("eps", 1e-5))
    return graph.node("BatchNormalization", x, scale, shift, mean, variance, epsilon=epsilon)


LAYERS = {
    "DenseLayer": Layer(_dense, 2, has_weights=True),
    "OutputLayer": Layer(_dense, 2, has_weights=True),
    "RnnOutputLayer": Layer(_dense, 3, has_weights=True),
    "LossLayer": Layer(_loss, 2),
    "RnnLossLayer": Layer(_loss, 3),
    "CnnLossLayer": Layer(_loss, 4),
    "ActivationLayer": Layer(activated),
    "DropoutLayer": Layer(lambda graph, layer, x: x),
    "BatchNormalization": Layer(_batch_norm, has_weights=True),
    "ConvolutionLayer": Layer(spatial.convolution, 4, has_weights=True),
    "Convolution1DLayer": Layer(spatial.convolution, 3, has_weights=True),
    "DepthwiseConvolution2D": Layer(spatial.depthwise, 4, has_weights=True),
    "SeparableConvolution2D": Layer(spatial.separable, 4, has_weights=True),
    "SubsamplingLayer": Layer(spatial.pooling, 4),
    "Subsampling1DLayer": Layer(spatial.pooling, 3),
    "GlobalPoolingLayer": Layer(spatial.global_pooling),
    "ZeroPaddingLayer": Layer(spatial.zero_padding, 4),
    "ZeroPadding1DLayer": Layer(spatial.zero_padding, 3),
    "Cropping2D": Layer(spatial.cropping, 4),
    "Cropping1D": Layer(spatial.cropping, 3),
    "Upsampling2D": Layer(spatial.upsampling, 4),
    "Bidirectional": Layer(recurrent.bidirectional, 3, has_weights=True),
    **{kind: Layer(build, 3, has_weights=True) for kind, build in recurrent.RECURRENT.items()},
}
