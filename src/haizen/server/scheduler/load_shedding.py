"""Refuse requests that would not be answered in time, so that an overloaded model wastes no work."""

import math
import statistics
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from haizen.core.errors import Overloaded
from haizen.core.settings import Limits
from haizen.server.scheduler.latency_estimate import FirstBatches, LatencyEstimate
from haizen.server.scheduler.queue import QueuedRequest, RequestQueue

_FORGOTTEN_AFTER_SECONDS = 3.0  # The latency estimate is dropped once the queue has been empty this long.
# Under lasting overload, a request is queued only if it should end within the first share of its time-out,
# and run only within the second. The gap between the two absorbs the estimate's error.
_TAKEN_WITHIN, _RUN_WITHIN = 0.85, 0.95
# If clients leave during this many of the last batches, they have a time-out that they do not declare. The
# shedder estimates that time-out, and calls it their patience.
_WASTED_RUNS, _OF_THE_LAST = 6, 12
_SHORTEST_PATIENCE = 0.25
# The patience grows with each batch, since more patient clients may have replaced the earlier ones.
_PATIENCE_GROWTH = 1.0003
_LESSON_SECONDS = 5.0  # The patience is forgotten this long after the last refusal that it caused.


class Capacity(NamedTuple):
    max_batch: int
    lanes: int  # The lanes that are running a batch now.
    most_lanes: int  # The lanes that there would be with all the workers that may still be added.


class LoadShedder:
    """Decides which requests to refuse.

    During a burst it uses the hopeful latency estimate. Once the queue has lasted longer than a request's
    time-out, the model counts as overloaded and the likely estimate applies.
    """

    def __init__(self, name: str, limits: Limits) -> None:
        self._name, self._timeout, self._max_wait = name, limits.timeout, limits.max_wait
        self.first_batches, self._latency = FirstBatches(), LatencyEstimate()
        self._queue_since = self._queue_seen_at = 0.0
        self._batch_count = 0
        # For each client that left, this holds the batch count at the time and the seconds that it had
        # waited.
        self._wasted: deque[tuple[int, float]] = deque(maxlen=_WASTED_RUNS)
        self._patience, self._patience_ends = math.inf, 0.0

    def _look_at(self, queue: RequestQueue) -> float:
        """Notes how long the queue has lasted, and returns the time.

        If the first request arrived after the previous call, the queue was empty in between.
        """
        now, likely = time.monotonic(), self._latency.likely
        if (empty_for := queue.first.queued_at - self._queue_seen_at) > 0:
            self._queue_since = queue.first.queued_at
            if empty_for > max(_FORGOTTEN_AFTER_SECONDS, likely.to_answer_at_best if likely else 0):
                self._latency.forget()
        self._queue_seen_at = now
        return now

    def on_batch(self, queued_requests: Sequence[QueuedRequest], queue: RequestQueue) -> None:
        if self.first_batches.was_one(queued_requests[0]) or not queue or queued_requests[0].is_background:
            return
        self._latency.add(queued_requests, now := self._look_at(queue))
        self._batch_count += 1
        self._patience = math.inf if now > self._patience_ends else self._patience * _PATIENCE_GROWTH

    def on_left_running(self, queued: QueuedRequest) -> None:
        """Learns the clients' patience from a request whose client left while it was running.

        Under overload, the first request in the queue is always the one whose client is about to give up.
        """
        now = time.monotonic()
        patience = now - queued.queued_at
        if queued.timeout < self._timeout or queued.waited < patience / 2:
            return
        if self._wasted and self._wasted[-1][0] == self._batch_count:
            return  # Clients that leave at the same moment are probably one program that has ended.
        self._wasted.append((self._batch_count, patience))
        if len(self._wasted) == _WASTED_RUNS and self._batch_count - self._wasted[0][0] <= _OF_THE_LAST:
            typical = statistics.median(seconds for _, seconds in self._wasted)
            self._patience = max(typical * _TAKEN_WITHIN, _SHORTEST_PATIENCE)
            self._patience_ends = now + self._patience + _LESSON_SECONDS

    def check(self, queue: RequestQueue, timeout: float, capacity_now: Callable[[], Capacity]) -> None:
        """Raises Overloaded if a new request would wait too long. The queue must not be empty."""
        now, patience = self._look_at(queue), self._patience_of(timeout)
        is_lasting = now - self._queue_since > min(timeout, patience, self._max_wait)
        if not (latency := self._latency.likely if is_lasting else self._latency.hopeful):
            return
        # Nearly always, even a batch for each waiting request on one lane would leave time enough.
        limit = min(self._max_wait, _TAKEN_WITHIN * min(timeout, patience))
        if len(queue) * latency.in_a_lane + latency.to_answer <= limit:
            return
        capacity = capacity_now()
        lanes = (is_lasting and capacity.lanes) or capacity.most_lanes
        # Only full batches are waited for, since the remaining requests will share this request's batch.
        wait = len(queue) // capacity.max_batch * latency.in_a_lane / lanes
        needed = wait + latency.to_answer * min(1, (len(queue) + 1) / latency.size)
        if wait > self._max_wait:
            raise self._refusal(wait, f"the limit is {self._max_wait:g} s (--max-wait)")
        if needed > timeout * (_TAKEN_WITHIN if is_lasting else 1):
            raise self._refusal(wait, f"this one's time-out is {timeout:.3g} s")
        if needed > patience * _TAKEN_WITHIN:
            self._patience_ends = now + patience + _LESSON_SECONDS
            raise self._refusal(wait, "its clients have been giving up sooner")

    def _patience_of(self, timeout: float) -> float:
        is_presumed = timeout >= self._timeout and time.monotonic() < self._patience_ends
        return self._patience if is_presumed else math.inf

    def _refusal(self, wait: float, why: str) -> Overloaded:
        return Overloaded(
            f"{self._name} has about {wait:.3g} s of requests waiting, and {why}; try again soon"
        )

    def too_late(self, queue: RequestQueue) -> Overloaded | None:
        """Returns a refusal if the first request can no longer be answered in time. Others wait behind it."""
        now, queued = self._look_at(queue), queue.first
        patience = self._patience_of(queued.timeout)
        is_lasting = now - self._queue_since > min(queued.timeout, patience)
        if queued.is_suspect or not (
            latency := self._latency.likely if is_lasting else self._latency.hopeful
        ):
            return None
        needed = now - queued.queued_at + latency.to_answer_at_best * min(1, len(queue) / latency.size)
        if needed > min(queued.timeout * (_RUN_WITHIN if is_lasting else 1), patience):
            return Overloaded(f"{self._name} is too busy to answer this request in time; try again soon")
        return None
