"""When to compare a build with its reference, and when their disagreement is too much to be chance."""

import math
import random
import time
from collections import deque
from collections.abc import Sequence

_MEAN_GAP = 20  # The average number of calls between comparisons. The time budget can make it larger.
# After a disagreement, this many calls are all compared, so that a shift is detected quickly.
_AFTER_A_DISAGREEMENT = 10
_WINDOWS = (10, 30, 100, 300, 1000)
_CHANCE = 1e-4


class AgreementMonitor:
    """Decides which calls to compare, and when a build disagrees too often to keep.

    It takes no lock, because a race between threads only adds or loses one comparison.
    """

    def __init__(self, min_agreement: float, share_of_time: float) -> None:
        self._allowed, self._share_of_time = 1 - min_agreement, share_of_time
        self._random = random.Random()  # The handler may depend on the global generator's state.
        self._calls_left, self._not_before, self._suspicion = _MEAN_GAP, 0.0, 0
        self._verdicts: deque[bool] = deque(maxlen=_WINDOWS[-1])

    def is_due(self) -> bool:
        self._calls_left -= 1
        if self._suspicion > 0 or (self._calls_left <= 0 and time.monotonic() >= self._not_before):
            self._suspicion -= 1
            self._calls_left = self._random.randint(_MEAN_GAP // 2, _MEAN_GAP * 3 // 2)
            return True
        return False

    def record(self, verdicts: Sequence[bool], seconds: float) -> str | None:
        """Records a comparison that took `seconds`. Returns the evidence if the build must be dropped."""
        self._not_before = time.monotonic() + seconds / self._share_of_time
        self._verdicts.extend(verdicts)
        if all(verdicts):
            return None
        self._suspicion = _AFTER_A_DISAGREEMENT
        latest = list(self._verdicts)
        for window in (latest[-size:] for size in _WINDOWS):
            if _chance_of_at_least(window.count(False), len(window), self._allowed) < _CHANCE:
                return f"it agreed on {sum(window)} of the last {len(window)} answers that were compared"
        return None


def _chance_of_at_least(count: int, evaluations: int, share: float) -> float:
    fewer = (math.comb(evaluations, k) * share**k * (1 - share) ** (evaluations - k) for k in range(count))
    return 1 - math.fsum(fewer)
