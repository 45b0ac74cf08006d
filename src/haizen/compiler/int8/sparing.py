"""Choose the layers that stay in float32, by measuring on the calibration samples."""

import bisect
import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from haizen.core.tensors import Tensors
from haizen.tasks.base import Task

# Runs the graph on some samples with the named layers in float32, and returns the task's numbers.
Trial = Callable[[Collection[str], Sequence[Tensors]], list[Tensors]]

_MOST_SPARED = 0.6  # A share of the work. With more in float32, too little speed is left to gain.
# The samples are few, so they must agree even with every error this much larger than it is.
_HEADROOM = 1.25
# The build without spared layers has failed, so its error must fall to this share, whatever the samples say.
_MOST_ERROR_LEFT = 0.8
# Ranking the layers and testing the choices each get this many multiplications, or about 20 s of one core.
_BUDGET = 1e12
_RANKED_ON, _TESTED_ON = (2, 16), (8, 128)  # The fewest and the most samples.


def layers_to_spare(
    work: Mapping[str, float], trial: Trial, task: Task[Any], samples: Sequence[Tensors], min_agreement: float
) -> list[str]:
    """Returns the cheapest layers that lift the agreement to `min_agreement`, or none if that is hopeless.

    `work` has the cost of each layer for one sample.
    """
    total = sum(work.values())
    if min(work.values()) > _MOST_SPARED * total:
        return []
    samples = samples[: _affordable(total * (math.log2(len(work)) + 3), *_TESTED_ON)]
    expected = trial(work, samples)
    count = _affordable(total * len(work), *_RANKED_ON)
    # The layers' errors are nearly independent, so each is measured with all the others in float32.
    harm = {
        name: task.comparator.error(trial(work.keys() - {name}, samples[:count]), expected[:count]) ** 2
        for name in work
    }
    worst = sorted(work, key=lambda name: -np.nan_to_num(harm[name] / work[name], nan=np.inf))
    spent = list(itertools.accumulate(work[name] for name in worst))
    worst = worst[: bisect.bisect(spent, _MOST_SPARED * total)]
    allowed = (1 - min_agreement) * len(samples) + 1e-9

    def misses(found: Sequence[Tensors], factor: float) -> int:
        pairs = zip(found, expected, strict=True)
        return sum(not task.agrees(_magnified(one, other, factor), other) for one, other in pairs)

    # One miss more than the share allows may be a near tie, which no choice of layers would settle.
    if not worst or (unavoidable := misses(trial(worst, samples), 1)) > allowed + 1:
        return []
    most_error = _MOST_ERROR_LEFT * task.comparator.error(trial((), samples), expected)

    def is_enough(count: int) -> bool:
        found = trial(worst[:count], samples)
        has_less_error = not task.comparator.error(found, expected) > most_error
        return has_less_error and misses(found, _HEADROOM) <= max(allowed, unavoidable)

    return worst[: bisect.bisect_left(range(len(worst)), True, lo=1, key=is_enough)]


def _affordable(work_for_each: float, fewest: int, most: int) -> int:
    return min(max(int(_BUDGET / work_for_each), fewest), most)


def _magnified(found: Tensors, expected: Tensors, factor: float) -> Tensors:
    """Returns `found` with its errors multiplied, wherever its values correspond to those of `expected`."""
    magnified = dict(found)
    for name, wanted in expected.items():
        if wanted.dtype.kind == "f" and found[name].shape == wanted.shape:
            with np.errstate(invalid="ignore"):  # A masked score is infinite in both.
                moved = wanted + factor * (found[name] - wanted)
            magnified[name] = np.where(np.isfinite(wanted), moved, found[name])
    return magnified
