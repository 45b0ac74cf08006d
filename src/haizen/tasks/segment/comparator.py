"""Compare two builds of a segmenter."""

import math
from collections.abc import Sequence

import numpy as np

from haizen.core.tensors import Array, Tensors
from haizen.tasks.comparator import Comparator

MIN_KEPT, MIN_KEPT_OF_OBJECTS = 0.98, 0.8
_CLASS_PLACES = 128 * 128
_SCORES_KEPT = 32_768
_LEAST_OBJECT = 16  # A share of fewer places than this says nothing.


class MapComparator(Comparator):
    """One picture's scores take tens of megabytes, so builds are compared on an even grid of places."""

    def kept(self, numbers: Tensors) -> Tensors:
        if "classes" in numbers:
            return numbers
        scores = numbers["scores"]
        return {
            "classes": _grid(scores, _CLASS_PLACES).argmax(axis=2).astype(np.uint16),
            "scores": _grid(scores, max(_SCORES_KEPT // scores.shape[2], 16)).copy(),
        }

    def difference(self, actual: Tensors, expected: Tensors) -> str | None:
        return super().difference(self._scores(actual), self._scores(expected))

    def error(self, actual: Sequence[Tensors], expected: Sequence[Tensors]) -> float:
        return super().error(list(map(self._scores, actual)), list(map(self._scores, expected)))

    def has_an_answer(self, expected: Tensors) -> bool:
        """A broken build also gives all pixels one class, so to agree on that shows nothing."""
        classes = self.kept(expected)["classes"]
        return bool(classes.min() != classes.max())

    def _scores(self, numbers: Tensors) -> Tensors:
        """Leaves the classes out, since rounding alone changes one where two scores tie."""
        return {"scores": self.kept(numbers)["scores"]}


def are_alike(classes: Array, expected: Array) -> bool:
    """Whether most pixels keep their class.

    A build that loses a small object still keeps nearly all pixels, so those outside the commonest class are
    also counted apart.
    """
    if classes.shape != expected.shape:
        return False
    same, commonest = classes == expected, np.bincount(expected.ravel()).argmax()
    of_objects = same[(classes != commonest) | (expected != commonest)]
    return bool(
        same.mean() >= MIN_KEPT
        and (len(of_objects) < _LEAST_OBJECT or of_objects.mean() >= MIN_KEPT_OF_OBJECTS)
    )


def _grid(scores: Array, places: int) -> Array:
    height, width, _ = scores.shape
    step = math.ceil(math.sqrt(height * width / places))
    return scores[min(step, height) // 2 :: step, min(step, width) // 2 :: step]
