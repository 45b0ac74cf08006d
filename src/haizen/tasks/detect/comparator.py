"""Compare two builds of a detector box against box, since their candidates come in any order."""

from collections.abc import Sequence

import numpy as np

from haizen.core.tensors import Tensors
from haizen.tasks.comparator import Comparator
from haizen.tasks.detect.boxes import Boxes, twins_of
from haizen.tasks.detect.config import DetectConfig
from haizen.tasks.detect.outputs import chosen_boxes

# Synthetic pictures hold no object, so this many of the best candidates are compared however low they score.
_ALWAYS_COMPARED = 20
_MIN_OVERLAP = 0.99
_SCORE_TOLERANCE, _SHARE_OF_A_LOW_SCORE, _SCORE_ROUNDING = 1e-3, 0.02, 1e-6


class BoxComparator(Comparator):
    outputs_are_ordered = False

    def __init__(self, config: DetectConfig) -> None:
        self._config = config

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
                    self._config.label(boxes.classes[at]),
                    [round(c) for c in boxes.corners[at].tolist()],
                )
                return f"{who} box of {label!r} at {corners} with the score {boxes.scores[at]:.3g}"
        return None

    def error(self, actual: Sequence[Tensors], expected: Sequence[Tensors]) -> float:
        """Returns the mean, over the reference's boxes, of 1 - IoU plus the score gap to its match."""
        pairs = zip(actual, expected, strict=True)
        twins = [twins_of(self._compared(wanted), Boxes(**found)) for found, wanted in pairs]
        errors = [float(error) for each in twins for error in 1 - each.overlap + each.score_gap]
        return sum(errors) / len(errors) if errors else float("inf")

    def can_differ(self, expected: Tensors) -> bool:
        return bool((expected["scores"] > 10 * _SCORE_ROUNDING).any())

    def has_an_answer(self, expected: Tensors) -> bool:
        return bool(len(chosen_boxes(expected, self._config).scores))

    def _compared(self, numbers: Tensors) -> Boxes:
        best = Boxes(**numbers).at(slice(_ALWAYS_COMPARED))
        boxes = Boxes(*map(np.concatenate, zip(chosen_boxes(numbers, self._config), best, strict=True)))
        return boxes.at(boxes.scores > _SCORE_ROUNDING)
