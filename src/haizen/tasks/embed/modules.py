"""The arithmetic of sentence-transformers' Pooling, Dense and Normalize modules."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from haizen.core.settings import Pooling
from haizen.core.tensors import Array
from haizen.tasks.common.vectors import length_of
from haizen.tasks.embed.config import DENSE_FILE, Activation, Dense

# Each takes the tokens' vectors, and the position in the text of the first of them.
_POOLINGS: dict[Pooling, Callable[[Array, int], Array]] = {
    "cls": lambda tokens, start: tokens[0],
    "max": lambda tokens, start: tokens.max(axis=0),
    "mean": lambda tokens, start: np.add.reduce(tokens, dtype=np.float32) / len(tokens),  # `mean` is slower.
    "mean_sqrt": lambda tokens, start: tokens.sum(axis=0) / len(tokens) ** 0.5,
    "last": lambda tokens, start: tokens[-1],
    "weighted_mean": lambda tokens, start: np.average(
        tokens, axis=0, weights=np.arange(len(tokens), dtype=np.float32) + (start + 1)
    ),
}
_erf = np.vectorize(math.erf, [np.float32])


def _sigmoid(values: Array) -> Array:
    return np.asarray(0.5 + 0.5 * np.tanh(values / 2))  # Unlike the usual form, this never overflows.


_ACTIVATIONS: dict[Activation, Callable[[Array], Array]] = {
    "Identity": lambda values: values,
    "Tanh": np.tanh,
    "ReLU": lambda values: np.maximum(values, 0),
    "LeakyReLU": lambda values: np.maximum(values, 0.01 * values),
    "GELU": lambda values: values * (1 + _erf(values / 2**0.5)) / 2,
    "Sigmoid": _sigmoid,
    "SiLU": lambda values: values * _sigmoid(values),
}


def pooled(tokens: Array, poolings: Sequence[Pooling], start: int) -> Array:
    """Joins the results of the poolings, which leave out the tokens before `start`."""
    return np.concatenate([_POOLINGS[pooling](tokens[start:], start) for pooling in poolings])


class DenseLayers:
    def __init__(self, layers: Sequence[Dense], folder: Path) -> None:
        stored = load_file(folder / DENSE_FILE) if layers else {}
        self._layers = [
            (layer, {name: stored[f"{position}.{name}"] for name in layer.shapes})
            for position, layer in enumerate(layers)
        ]

    def __call__(self, vector: Array) -> Array:
        for layer, tensors in self._layers:
            given = vector / length_of(vector) if layer.normalizes_first else vector
            linear = _product(tensors["linear.weight"], given) + tensors.get("linear.bias", 0)
            vector = _ACTIVATIONS[layer.activation](linear)
            if layer.has_a_residual:
                projection = tensors.get("residual.weight")
                vector = vector + (given if projection is None else _product(projection, given))
        return vector


def _product(matrix: Array, vector: Array) -> Array:
    """Multiplies without BLAS, whose threads would take cores from the lanes."""
    return np.asarray(np.einsum("oi,i->o", matrix, vector))
