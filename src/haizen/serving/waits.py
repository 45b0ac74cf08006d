"""Tell which requests would wait in vain, so that an overloaded model works only for those who stay."""

import math
import statistics
import time
from collections import deque
from collections.abc import Sequence

from haizen.core.errors import Overloaded
from haizen.core.settings import Limits
from haizen.serving.queue import Job

_BATCHES_KEPT, _FEWEST_BATCHES = 24, 4
_SUMMARY_SECONDS = 0.05
# Shares of a request's time-out. The gap between them absorbs the error of an estimate.
_TAKEN_WITHIN, _RUN_WITHIN = 0.85, 0.95
_WASTED_RUNS, _OF_THE_LAST = 6, 12  # So many show that clients have a time-out that they do not declare.
_SHORTEST_PATIENCE = 0.25
_PATIENCE_GROWTH = 1.0003  # With each batch, since those clients may have gone and patient ones come.
_LESSON_SECONDS = 5.0  # After the last refusal that it led to.


class Waits:
    """It hears of batches only while requests wait, so a model that keeps up pays nothing."""

    def __init__(self, name: str, limits: Limits) -> None:
        self._name, self._timeout, self._max_wait = name, limits.timeout, limits.max_wait
        self._batches: deque[tuple[float, float]] = deque(maxlen=_BATCHES_KEPT)
        self._run = self._each = 0.0  # Seconds: of a batch, and by which each request delays those behind it.
        self._summarised_at = 0.0
        self._batch_count = 0
        self._wasted: deque[tuple[int, float]] = deque(maxlen=_WASTED_RUNS)  # Batch counts, and patiences.
        self._patience, self._patience_ends = math.inf, 0.0

    def on_batch(self, jobs: Sequence[Job], running: int) -> None:
        """`running` is how many batches ran at once."""
        now, first = time.monotonic(), jobs[0]
        seconds = now - first.queued_at - first.waited
        self._batch_count += 1
        self._patience *= _PATIENCE_GROWTH
        if first.result.done() and not first.stream:  # It may have been cut short.
            seconds = max(seconds, self._run)
        # A time-out covers only a stream's first piece.
        self._batches.append((seconds / (len(jobs) * running), 0.0 if first.stream else seconds))
        is_known = len(self._batches) >= _FEWEST_BATCHES
        if is_known and (now - self._summarised_at > _SUMMARY_SECONDS):
            usual = sorted(self._batches)[:-1]  # One odd request says nothing of the next.
            self._each, self._run = (sum(column) / len(usual) for column in zip(*usual, strict=True))
            self._summarised_at = now
            if now > self._patience_ends:
                self._patience = math.inf

    def on_left_running(self, job: Job) -> None:
        """Under overload, the head of a queue is always the request whose client is about to give up."""
        now = time.monotonic()
        patience = now - job.queued_at
        if job.timeout < self._timeout or job.waited < patience / 2:
            return
        if self._wasted and self._wasted[-1][0] == self._batch_count:
            return  # Many that leave at once are one program that has ended.
        self._wasted.append((self._batch_count, patience))
        if len(self._wasted) == _WASTED_RUNS and self._batch_count - self._wasted[0][0] <= _OF_THE_LAST:
            typical = statistics.median(seconds for _, seconds in self._wasted)
            self._patience = max(typical * _TAKEN_WITHIN, _SHORTEST_PATIENCE)
            self._patience_ends = now + self._patience + _LESSON_SECONDS

    def check(self, waiting: int, timeout: float) -> None:
        """For a request that would have `waiting` others before it."""
        wait = waiting * self._each
        if wait > self._max_wait:
            raise self._refusal(wait, f"the limit is {self._max_wait:g} s (--max-wait)")
        if wait + self._run > timeout * _TAKEN_WITHIN:
            raise self._refusal(wait, f"this one's time-out is {timeout:.3g} s")
        if wait + self._run > self._patience * _TAKEN_WITHIN and self._presumes_of(timeout):
            self._patience_ends = time.monotonic() + self._patience + _LESSON_SECONDS
            raise self._refusal(wait, "its clients have been giving up sooner")

    def _presumes_of(self, timeout: float) -> bool:
        return timeout >= self._timeout and time.monotonic() < self._patience_ends

    def _refusal(self, wait: float, why: str) -> Overloaded:
        return Overloaded(
            f"{self._name} has about {wait:.3g} s of requests waiting, and {why}; try again soon"
        )

    def too_late(self, job: Job) -> Overloaded | None:
        """For the one at the head of the queue, when others could use its turn."""
        if job.is_suspect or not self._each:
            return None
        needed = time.monotonic() - job.queued_at + self._run
        if needed > job.timeout * _RUN_WITHIN or (needed > self._patience and self._presumes_of(job.timeout)):
            return Overloaded(f"{self._name} is too busy to answer this request in time; try again soon")
        return None
