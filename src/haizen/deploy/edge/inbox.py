"""Passes the broker's messages to the running workload, and holds them back during a switch."""

import contextlib
import zlib
from collections.abc import Callable, Iterator

from haizen.core.errors import HaizenError, Overloaded
from haizen.deploy.edge.receipts import Receipt, Release
from haizen.deploy.edge.replies import MOST_WAITING
from haizen.deploy.edge.unit import LIMITS
from haizen.host.log import LogThrottle

Route = Callable[[str, bytes, HaizenError | None, Receipt], None]

_REMEMBERED_TOPICS = 1000
_NO_ROOM = Overloaded("the device is changing versions, and has no room for more messages")


class Inbox:
    def __init__(self, route: Route) -> None:
        self._route = route
        self._held: list[tuple[str, bytes, HaizenError | None, Receipt, Release]] | None = None
        self._held_bytes = 0
        self._log_throttle = LogThrottle(quiet_seconds=10)
        self._last_heard: dict[str, int] = {}  # The checksum of each topic's last payload.

    def put(self, topic: str, payload: bytes, is_retained: bool, receipt: Receipt) -> None:
        before, self._last_heard[topic] = self._last_heard.pop(topic, None), zlib.crc32(payload)
        if len(self._last_heard) > _REMEMBERED_TOPICS:
            del self._last_heard[next(iter(self._last_heard))]
        # The broker resends a retained message to every new connection, and it must run only once.
        if is_retained and before == self._last_heard[topic]:
            return
        if self._held is None:
            self._route(topic, payload, None, receipt)
        elif (
            len(self._held) < LIMITS.queue_requests and self._held_bytes + len(payload) <= LIMITS.queue_bytes
        ):
            self._held.append((topic, payload, None, receipt, receipt.hold()))
            self._held_bytes += len(payload)
        elif len(self._held) < MOST_WAITING:
            self._held.append((topic, b"", _NO_ROOM, receipt, receipt.hold()))
        else:
            self._log_throttle.warn(f"{MOST_WAITING:,} messages wait for a new version, so more are ignored")

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        self._held, self._held_bytes = [], 0
        try:
            yield
        finally:
            held, self._held = self._held, None
            for topic, payload, refusal, receipt, release in held:
                self._route(topic, payload, refusal, receipt)
                release(True)
