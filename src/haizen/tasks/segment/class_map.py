"""From a model's scores to the class of each pixel of the picture.

The libraries resize every class's scores to the picture and then take the best, which for 12 megapixels and
150 classes needs 7 GB. This gives the same result a tile at a time, and leaves out of each tile the classes
that cannot win in it.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from haizen.core.tensors import Array

_TILE = 48  # A tile's scores for 150 classes then fit in the CPU's cache.


class _Span(NamedTuple):
    """One tile along one axis."""

    pixels: slice
    sources: Array  # The places of the scores that these pixels blend. There are at least two.
    weights: Array  # This is [pixels, sources].


def class_map(scores: Array, width: int, height: int) -> Array:
    """Resizes finite scores of [h, w, classes] bilinearly, and returns the best class of each pixel."""
    classes = np.empty((height, width), np.uint8 if scores.shape[2] <= 256 else np.uint16)
    columns = list(_spans(scores.shape[1], width))
    for row in _spans(scores.shape[0], height):
        band = np.ascontiguousarray(scores[row.sources])
        possible = _possible_winners(band)
        for column in columns:
            cells = possible[column.sources[0] : max(column.sources[-1], column.sources[0] + 1)]
            rivals = np.flatnonzero(cells.any(axis=0))
            if len(rivals) == 1:
                classes[row.pixels, column.pixels] = rivals[0]
                continue
            patch = band[:, column.sources].take(rivals, axis=2)
            blended = row.weights @ (column.weights @ patch).reshape(len(patch), -1)
            best = blended.reshape(len(blended), -1, len(rivals)).argmax(axis=2)
            classes[row.pixels, column.pixels] = rivals[best]
    return classes


def _spans(before: int, after: int) -> Iterator[_Span]:
    """Follows PyTorch's `interpolate` without `align_corners`, which blends the two nearest scores."""
    for start in range(0, after, _TILE):
        pixels = np.arange(start, min(start + _TILE, after))
        centres = ((pixels + 0.5) * before / after - 0.5).clip(0, before - 1)
        # The last place is reached from the one before it, so that each pixel lies between two.
        low = centres.astype(np.intp).clip(max=max(before - 2, 0))
        sources, places = np.unique([low, low + 1], return_inverse=True)
        weights = np.zeros((len(pixels), len(sources)), np.float32)
        weights[pixels - start, places.reshape(2, -1)] = low + 1 - centres, centres - low
        yield _Span(slice(start, start + len(pixels)), sources.clip(max=before - 1), weights)


def _possible_winners(band: Array) -> Array:
    """Returns [columns, classes], which says who may win between each column of scores and the next.

    A blend lies between the least and the greatest of its cell's four corners. So a class cannot win in a
    cell where its greatest corner is under another class's least.
    """
    # To subtract each place's best score changes no winner, and brings the corners closer together.
    gaps = band - band.max(axis=2, keepdims=True)
    gaps = gaps if gaps.shape[1] > 1 else gaps.repeat(2, axis=1)
    least, greatest = np.minimum(gaps[:-1], gaps[1:]), np.maximum(gaps[:-1], gaps[1:])
    least, greatest = np.minimum(least[:, :-1], least[:, 1:]), np.maximum(greatest[:, :-1], greatest[:, 1:])
    return np.asarray((greatest >= least.max(axis=2, keepdims=True)).any(axis=0))


def scores_in(output: Array, planes: bool) -> Array:
    """Returns the first picture's scores as [h, w, channels]. A lone channel may have no axis of its own."""
    scores: Array = output[0].astype(np.float32, copy=False)
    return scores[..., None] if scores.ndim == 2 else scores.transpose(1, 2, 0) if planes else scores
