"""What a build's numbers are measured by: value against value, or for a detector, box against box."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

import numpy as np

from haizen.core.tensors import Tensors
from haizen.runtime.bundles.compare import difference, relative_error
from haizen.tasks.base import Task
from haizen.tasks.detect_boxes import Boxes, twins_of

if TYPE_CHECKING:  # A worker that serves text does not load the libraries for pictures.
    from haizen.tasks.detect import Detect

# Made-up pictures hold no object, so the best candidates count too, however low they score.
_ALWAYS_COMPARED = 20
_MIN_OVERLAP = 0.99
_SCORE_TOLERANCE, _SHARE_OF_A_LOW_SCORE, _SCORE_ROUNDING = 1e-3, 0.02, 1e-6


class Comparator:
    def difference(self, actual: Tensors, expected: Tensors) -> str | None:
        """How `actual` differs by more than rounding, or None if it does not."""
        return difference(actual, expected)

    def error(self, actual: Sequence[Tensors], expected: Sequence[Tensors]) -> float:
        return relative_error(actual, expected)

    def can_differ(self, expected: Tensors) -> bool:
        """Whether `difference` has anything to go by, so that a broken build would show."""
        return True

    def has_an_answer(self, expected: Tensors) -> bool:
        """Whether to agree with it says anything about a build."""
        return True


class _BoxComparator(Comparator):
    def __init__(self, task: "Detect") -> None:
        self._task = task

    def difference(self, actual: Tensors, expected: Tensors) -> str | None:
        for one, other, who in (
            (expected, actual, "it lacks the reference's"),
            (actual, expected, "only it has"),
        ):
            boxes = self._compared(one)
            twins = twins_of(boxes, Boxes(**other))
            allowed = np.minimum(_SCORE_TOLERANCE, _SHARE_OF_A_LOW_SCORE * boxes.scores) + _SCORE_ROUNDING
            for at in np.flatnonzero((twins.overlap < _MIN_OVERLAP) | (twins.score_gap > allowed))[:1]:
                label, corners = (
                    self._task.label(boxes.classes[at]),
                    [round(c) for c in boxes.corners[at].tolist()],
                )
                return f"{who} box of {label!r} at {corners} with the score {boxes.scores[at]:.3g}"
        return None

    def error(self, actual: Sequence[Tensors], expected: Sequence[Tensors]) -> float:
        """The mean, over the reference's boxes, of what the twin lacks in overlap and is off in score."""
        pairs = zip(actual, expected, strict=True)
        twins = [twins_of(self._compared(wanted), Boxes(**found)) for found, wanted in pairs]
        errors = [float(error) for each in twins for error in 1 - each.overlap + each.score_gap]
        return sum(errors) / len(errors) if errors else float("inf")

    def can_differ(self, expected: Tensors) -> bool:
        return bool((expected["scores"] > 10 * _SCORE_ROUNDING).any())

    def has_an_answer(self, expected: Tensors) -> bool:
        return bool(len(self._task.chosen(expected).scores))

    def _compared(self, numbers: Tensors) -> Boxes:
        best = Boxes(**numbers).at(slice(_ALWAYS_COMPARED))
        boxes = Boxes(*map(np.concatenate, zip(self._task.chosen(numbers), best, strict=True)))
        return boxes.at(boxes.scores > _SCORE_ROUNDING)


def comparator_for(task: Task) -> Comparator:
    return _BoxComparator(cast("Detect", task)) if task.signature.gives == "boxes" else Comparator()
