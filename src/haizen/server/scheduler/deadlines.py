"""Work out a deployment's time-outs, and expire the requests that exceed theirs."""

import asyncio
import contextvars
import time
from collections.abc import Callable

from haizen.core.predictor import Launch
from haizen.core.settings import Limits
from haizen.server.scheduler.queue import QueuedRequest

_TICK_SECONDS = 0.001  # The event loop's timers have no finer resolution.


def times_for(launch: Launch, limits: Limits, own_timeout: float | None) -> tuple[float, float, str]:
    """Returns a request's time-out, the hang time-out, and the name of the setting that gave the latter.

    Users' code reports no progress while it runs, so only its request's deadline can show that it has hung.
    """
    timeout, hang_timeout, setting = limits.timeout, limits.hang_timeout, limits.hang_setting
    if launch.hang_timeout:
        hang_timeout, setting = launch.hang_timeout, launch.hang_setting
        timeout = own_timeout or max(timeout, hang_timeout)
    if own_timeout and own_timeout > hang_timeout:
        return timeout, own_timeout, "its timeout"
    if launch.is_user_code and not setting and timeout > hang_timeout:
        return timeout, timeout, "--timeout"
    return timeout, hang_timeout, setting


class Deadlines:
    """Requests with the usual time-out expire in the order of arrival, so one timer serves them all."""

    def __init__(self, usual: float, expire: Callable[[QueuedRequest], None]) -> None:
        self._usual, self._expire, self._loop = usual, expire, asyncio.get_running_loop()
        self._in_order: dict[QueuedRequest, None] = {}
        self._timer: asyncio.TimerHandle | None = None

    def watch(self, queued: QueuedRequest) -> None:
        if queued.timeout != self._usual:
            timer = self._loop.call_later(queued.timeout, self._expire, queued)
            queued.lift_deadline = lambda _: timer.cancel()
            return
        self._in_order[queued], queued.lift_deadline = None, self._in_order.pop
        if not self._timer:  # The timer outlives this request, so it must not hold the request's context.
            self._timer = self._loop.call_later(queued.timeout, self._on_timer, context=contextvars.Context())

    def _on_timer(self) -> None:
        while queued := next(iter(self._in_order), None):
            if (left := queued.queued_at + queued.timeout - time.monotonic()) > 0:
                self._timer = self._loop.call_later(max(left, _TICK_SECONDS), self._on_timer)
                return
            queued.lift_deadline = None
            del self._in_order[queued]  # The request may already be over, as when its caller was cancelled.
            # A separate callback keeps this timer going if it raises.
            self._loop.call_soon(self._expire, queued)
        self._timer = None
