"""Which of a deployment's running batches are long, so that short requests should pass them."""

import asyncio
from collections.abc import Callable, Sequence

from haizen.server.scheduler.queue import QueuedRequest

# A batch that ends sooner is cheaper to wait for than to pass.
_PASSED_AFTER_SECONDS = 0.05


class LongBatches:
    """Tracks the long batches, each of which is identified by its first request."""

    def __init__(self, dispatch: Callable[[], None]) -> None:
        self._dispatch = dispatch
        self._timers: dict[QueuedRequest, asyncio.TimerHandle] = {}
        self.passable: set[QueuedRequest] = set()

    def add(self, queued_requests: Sequence[QueuedRequest]) -> None:
        loop = asyncio.get_running_loop()
        self._timers[queued_requests[0]] = loop.call_later(
            _PASSED_AFTER_SECONDS, self._let_pass, queued_requests[0]
        )

    def _let_pass(self, first: QueuedRequest) -> None:
        self.passable.add(first)
        self._dispatch()

    def discard(self, queued_requests: Sequence[QueuedRequest]) -> None:
        if timer := self._timers.pop(queued_requests[0], None):
            timer.cancel()
            self.passable.discard(queued_requests[0])
