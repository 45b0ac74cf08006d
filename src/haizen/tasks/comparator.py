"""Compare the numbers of two builds."""

import math
from collections.abc import Sequence

import numpy as np

from haizen.core.tensors import Array, Tensors

# These are far above the error from reordering operations, and far below that from a narrower type.
_TOLERANCES = {"float16": 2e-2, "float32": 1e-3, "float64": 1e-9}


def difference(actual: Tensors, expected: Tensors) -> str | None:
    """How `actual` differs by more than rounding, or None if it does not."""
    for name, wanted in expected.items():
        if (found := actual.get(name)) is None:
            return f"it has no output {name!r}"
        if (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
            return f"{name!r} is {found.dtype} {list(found.shape)}, not {wanted.dtype} {list(wanted.shape)}"
        wrong = np.flatnonzero(~_close(found, wanted))
        if wrong.size:
            return f"{name!r} has {found.flat[wrong[0]]} where the reference has {wanted.flat[wrong[0]]}"
    return None


def _close(found: Array, wanted: Array) -> Array:
    if wanted.dtype.kind != "f":
        return np.asarray(found == wanted)
    tolerance = _TOLERANCES[wanted.dtype.name]
    sizes = np.abs(wanted[np.isfinite(wanted)].astype(np.float64))
    # Values near zero have the rounding error of typical values. The largest value is no guide to that, since
    # it may be a mask's -1e9.
    typical = np.quantile(sizes, 0.9) + 0.01 * min(sizes.max(), 1) if sizes.size else 0
    return np.asarray(
        np.isclose(found.astype(np.float64), wanted, rtol=tolerance, atol=tolerance * typical, equal_nan=True)
    )


def relative_error(actual: Sequence[Tensors], expected: Sequence[Tensors]) -> float:
    """The root mean square of the differences, over that of the expected values."""
    error = size = 0.0
    for found, wanted in zip(actual, expected, strict=True):
        for name, array in wanted.items():
            if found[name].shape != array.shape:
                return float("inf")
            if array.dtype.kind != "O":
                finite = np.isfinite(array)
                values = array[finite].astype(np.float64)
                error += float(np.square(found[name][finite] - values).sum())
                size += float(np.square(values).sum())
    return math.sqrt(error / (size or 1))


class Comparator:
    """Compares value with value. A task whose numbers need another measure has a subclass."""

    # Whether a graph's raw outputs come in a fixed order, so that they can be compared without `Task.read`.
    outputs_are_ordered = True

    def kept(self, numbers: Tensors) -> Tensors:
        """Returns what the compiler keeps of one instance's numbers, of which it may hold a thousand.

        If it is less than all, the other methods, `Task.agrees` and `Task.prediction_features` take either.
        """
        return numbers

    def difference(self, actual: Tensors, expected: Tensors) -> str | None:
        """How `actual` differs by more than rounding, or None if it does not."""
        return difference(actual, expected)

    def error(self, actual: Sequence[Tensors], expected: Sequence[Tensors]) -> float:
        return relative_error(actual, expected)

    def can_differ(self, expected: Tensors) -> bool:
        """Whether `expected` gives `difference` anything to compare, so a broken build would show."""
        return True

    def has_an_answer(self, expected: Tensors) -> bool:
        """Whether agreeing with `expected` says anything about a build.

        An empty detection, for one, does not.
        """
        return True
