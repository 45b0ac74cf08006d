"""A lane's seconds in each stage, as plain sums."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from haizen.core.stages import Claim

# `time.perf_counter` when a batch arrived, and once it was decoded, predicted and encoded.
Marks = tuple[float, float, float, float]


class StageTimer:
    def __init__(self, is_user_code: bool) -> None:
        self.unclaimed = "handler" if is_user_code else "engine"
        self.seconds: defaultdict[str, float] = defaultdict(float)

    def add(self, marks: Marks, claims: Sequence[Claim], requests: int) -> None:
        """Adds a batch's times once per request, since each request waits for the whole batch."""
        arrived, decoded, predicted, encoded = marks
        seconds, predicting = self.seconds, (predicted - decoded) * requests
        seconds["decode"] += (decoded - arrived) * requests
        seconds["encode"] += (encoded - predicted) * requests
        if claims and (claimed := sum([ended - started for _, started, ended in claims])) > 0:
            # A pipeline's branches overlap, so their claims are scaled down to the time that really passed.
            weight = min(requests, predicting / claimed)
            for stage, started, ended in claims:
                seconds[stage] += (ended - started) * weight
            predicting -= claimed * weight
        seconds[self.unclaimed] += predicting


def totals_of(stage_timers: Iterable[StageTimer]) -> dict[str, float]:
    """Sums the timers' seconds by stage. This is safe to call from any thread."""
    totals: dict[str, float] = {}
    for stage_timer in stage_timers:
        for stage, seconds in stage_timer.seconds.copy().items():
            totals[stage] = totals.get(stage, 0) + seconds
    return totals
