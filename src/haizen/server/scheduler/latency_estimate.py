"""How long a model's batches have been taking."""

import statistics
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from haizen.server.scheduler.queue import QueuedRequest
from haizen.server.scheduler.replica import Replica

_BATCHES_KEPT, _FEWEST_BATCHES = 24, 4
_SUMMARY_SECONDS = 0.05


class Estimate(NamedTuple):
    """The times, in seconds, that a batch of `size` requests is expected to take."""

    size: int
    in_a_lane: float
    to_answer: float  # It is 0 for a stream, whose time-out covers only its first piece.
    to_answer_at_best: float


class LatencyEstimate:
    def __init__(self) -> None:
        self._batches: deque[tuple[int, float, float]] = deque(maxlen=_BATCHES_KEPT)
        self._summarised_at = 0.0
        self.hopeful: Estimate | None = None  # This estimate discounts the slow batches.
        self.likely: Estimate | None = None

    def add(self, queued_requests: Sequence[QueuedRequest], now: float) -> None:
        first = queued_requests[0]
        seconds = now - first.queued_at - first.waited
        # The request was abandoned, so its batch may have ended early.
        if self.likely and first.result.done() and not first.stream:
            seconds = max(seconds, self.likely.to_answer)
        self._batches.append((len(queued_requests), seconds, 0.0 if first.stream else seconds))
        if len(self._batches) >= _FEWEST_BATCHES and now - self._summarised_at > _SUMMARY_SECONDS:
            self._summarised_at = now
            self._summarise()

    def _summarise(self) -> None:
        # Only the large batches count, because the estimate is for a long queue, which makes large batches.
        size = sorted(size for size, _, _ in self._batches)[-_FEWEST_BATCHES]
        large = sorted((batch for batch in self._batches if batch[0] >= size), key=lambda batch: batch[1])
        # The slowest batch is dropped, because one outlier says nothing about the next batch.
        sizes, in_a_lane, to_answer = zip(*large[:-1], strict=True)
        size, columns = max(sizes), (in_a_lane, to_answer)
        means = [statistics.fmean(each) for each in columns]
        lows = [min(mean, statistics.median_low(each)) for mean, each in zip(means, columns, strict=True)]
        self.likely = Estimate(size, means[0], means[1], sorted(to_answer)[len(to_answer) // 4])
        self.hopeful = Estimate(size, lows[0], lows[1], min(to_answer))

    def forget(self) -> None:
        self._batches.clear()
        self.hopeful = self.likely = None


class FirstBatches:
    """Finds each lane's first batch, which may load or compile something and so is left out of estimates."""

    def __init__(self) -> None:
        self._unused_lanes: dict[Replica, int] = {}
        self._running: dict[QueuedRequest, Replica] = {}

    def on_run(self, replica: Replica, first: QueuedRequest) -> None:
        """Detects a lane's first batch. A replica uses a new lane only when all that it has used are busy."""
        if replica.free_lanes < self._unused_lanes.get(replica, replica.free_lanes + 1):
            self._unused_lanes[replica], self._running[first] = replica.free_lanes, replica

    def was_one(self, first: QueuedRequest) -> bool:
        """Returns whether a batch was its lane's first. Call it once for each batch that ends."""
        return self._running.pop(first, None) is not None

    def on_lost(self, replica: Replica) -> None:
        self._unused_lanes.pop(replica, None)
        self._running = {queued: its for queued, its in self._running.items() if its is not replica}
