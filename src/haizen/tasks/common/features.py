"""The few numbers and categories by which an input or a prediction is compared with the samples."""

from collections.abc import Sequence

import numpy as np

from haizen.core.tensors import Array, Tensors, TensorSpec

# A float is a quantity, and an int a category. Stored profiles refer to features by name, so a feature whose
# meaning changes needs a new name.
Features = dict[str, float | int]

MAX_FEATURES = 100  # Each feature is a time series in the metrics.
_GRID = 32  # About this many pixels are sampled along each side.
_MAX_VALUES = 4096
_MAX_ELEMENTS = 32


def of_scores(scores: Array) -> Features:
    """Returns the top class and its margin, which, unlike a probability, never saturates."""
    best = np.sort(scores)[-2:]
    return {"class": int(scores.argmax()), "margin": float(best[-1] - (best[0] if len(best) > 1 else 0))}


def of_pixels(pixels: Array) -> Features:
    rows, columns = (max(side // _GRID, 1) for side in pixels.shape[:2])
    grid = pixels[::rows, :-1:columns].astype(np.float32)
    neighbours = pixels[::rows, 1::columns]
    means = grid.mean(axis=(0, 1)).tolist()
    grey = grid.mean(axis=2, keepdims=True)
    return {
        "brightness": sum(means) / len(means),
        "contrast": float(grey.std()),
        "saturation": float(np.abs(grid - grey).mean()),
        "warmth": means[0] - means[-1],
        "sharpness": float(np.abs(grid - neighbours).mean()),
    }


def of_tokens(ids: Array) -> Features:
    """Returns a text's features.

    Token ids show rarity, since vocabularies are roughly ordered by frequency.
    """
    return {
        "tokens": float(len(ids)),
        "rarity": float(np.log1p(ids).mean()),
        "variety": len(set(ids.tolist())) / len(ids),
    }


def of_tensors(tensors: Tensors, specs: Sequence[TensorSpec], with_the_largest: bool) -> Features:
    """Returns features of a batch's first row only, since the rows of one request are seldom independent."""
    batched = {spec.name for spec in specs if spec.shape and len(spec.shape) > 1 and spec.shape[0] is None}
    features: Features = {}
    for name, array in tensors.items():
        if array.dtype.kind not in "biuf" or not array.size:
            continue
        every = (array[0] if name in batched else array).reshape(-1)
        values = every[:: len(every) // _MAX_VALUES | 1].astype(np.float64)
        if len(values) > 1:
            features |= {f"{name} mean": float(values.mean()), f"{name} spread": float(values.std())}
        features[f"{name} size"] = float(len(every))
        if len(every) <= _MAX_VALUES:
            elements = values[:_MAX_ELEMENTS].tolist()
            features |= {f"{name}[{place}]": value for place, value in enumerate(elements)}
            if with_the_largest and len(values) > 1:
                features[f"{name} argmax"] = int(values.argmax())
    return dict(list(features.items())[:MAX_FEATURES])
