"""The arithmetic of int8: how a layer's weights are rounded, and how its input is prepared."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from haizen.core.tensors import Array

TOP = 255  # An activation becomes a whole number from 0 to this.
_LARGEST_WEIGHT = 127
# Without VNNI, x86 adds the products of weights 2n and 2n + 1 in 16 bits, and saturates. That cannot happen
# if the two weights add up to no more than this. It leaves most of the eighth bit that 7-bit weights give up.
_LARGEST_PAIR = 32767 // TOP
_ZERO_POINTS = (128, 96, 64, 32, 16)  # The lower ones suit the output of GELU, which is hardly ever negative.
_STRENGTHS = (0.25, 0.5, 0.75)
# Smoothing takes a pass over the input, so it must divide the layer's squared error by this.
_WORTHWHILE_SMOOTHING = 1.5
# A channel that is quiet in the samples may not be so later. It counts as at least this share of the mean.
_QUIETEST = 0.1


@dataclass(frozen=True)
class Activation:
    """How a layer's input is quantised, apart from each token's scale, which is found at run time."""

    zero_point: int
    # SmoothQuant's factor for each channel. The input is multiplied by it, and the weights are divided.
    smoothing: Array | None


def round_weights(matrix: Array) -> tuple[Array, Array]:
    """Returns an [inputs, outputs] matrix in int8, and each output's scale."""
    scales = _weight_scales(matrix)
    exact = matrix / scales
    rounded = np.rint(exact)
    # Both weights of a pair may have been rounded away from zero. The first then gives one back.
    first, second = _pairs(rounded)
    excess = first + second - np.clip(first + second, -_LARGEST_PAIR, _LARGEST_PAIR)
    first -= excess
    return rounded.astype(np.int8), scales


def plan_activation(tokens: Array, matrix: Array) -> Activation:
    """Returns the plan with the least expected error. `tokens` are typical rows of the layer's input."""
    tokens = tokens.astype(np.float64)
    error, plain = _best_zero_point(tokens, matrix, None)
    smoothed = (_best_zero_point(tokens, matrix, factors) for factors in _smoothings(tokens, matrix))
    least, best = min(smoothed, key=lambda pair: pair[0], default=(error, plain))
    return best if least * _WORTHWHILE_SMOOTHING < error else plain


def _smoothings(tokens: Array, matrix: Array) -> Iterator[Array]:
    """Yields factors that shrink the channels whose values are large and whose weights are small."""
    # The fourth power follows a channel's peaks, which set the tokens' scales, but is steadier than they are.
    peaks = np.sqrt(np.sqrt(np.square(np.square(tokens)).mean(axis=0)))
    sizes = np.sqrt(np.einsum("ij,ij->i", matrix, matrix, dtype=np.float64))
    if peaks.any() and sizes.any():
        ratios = np.maximum(sizes, _QUIETEST**2 * sizes.mean()) / np.maximum(peaks, _QUIETEST * peaks.mean())
        for strength in _STRENGTHS:
            # No factor is above 1, so no finite input overflows.
            yield np.asarray((ratios / ratios.max()) ** strength, np.float32)


def _best_zero_point(tokens: Array, matrix: Array, smoothing: Array | None) -> tuple[float, Activation]:
    """Returns the plan for this smoothing, after a multiple of the squared error that it should cause.

    Rounding adds noise in proportion to its step. The weights carry the tokens' noise to the result, and the
    tokens carry the weights'.
    """
    if smoothing is not None:
        tokens, matrix = tokens * smoothing, matrix / smoothing[:, None]
    highest, lowest = tokens.max(axis=1), tokens.min(axis=1)
    squared_step, zero_point = min(
        (
            (np.square(np.maximum(highest / (TOP - zero), -lowest / zero)).mean(), zero)
            for zero in _ZERO_POINTS
        ),
        key=lambda pair: pair[0],
    )
    of_tokens = squared_step * np.einsum("ij,ij->", matrix, matrix, dtype=np.float64)
    of_weights = np.square(_weight_scales(matrix), dtype=np.float64).sum() * tokens.var(axis=0).sum()
    return float(of_tokens + of_weights), Activation(zero_point, smoothing)


def _weight_scales(matrix: Array) -> Array:
    first, second = _pairs(matrix)
    by_pairs = np.abs(first + second).max(axis=0, initial=0) / _LARGEST_PAIR
    scales = np.maximum(np.abs(matrix).max(axis=0) / _LARGEST_WEIGHT, by_pairs)
    return np.asarray(np.maximum(scales, np.finfo(np.float32).tiny), np.float32)


def _pairs(matrix: Array) -> tuple[Array, Array]:
    """Returns views of the even and the odd rows. A last row that has no partner is left out."""
    return matrix[:-1:2], matrix[1::2]
