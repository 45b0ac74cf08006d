"""Count gRPC's messages that are still arriving against the same budget as HTTP's bodies.

gRPC shows a message only once it is whole. So a connection holds the bytes that the kernel has received on
it, minus the messages that gRPC has delivered. Only Linux reports the kernel's count.
"""

import asyncio
import contextlib
import time
from collections import OrderedDict
from collections.abc import Awaitable, Iterator
from typing import Any

import grpc

from haizen.core.settings import MB, SLOW_CLIENT_BYTES
from haizen.server.transport.bodies import NO_ROOM_FOR_A_BODY
from haizen.server.transport.connection_limiter import CONNECTION_LIMITER
from haizen.server.transport.grpc.received_bytes import address_of, bytes_received

_REFUSED = object()
_TOO_MANY_SILENT = "too many connections hold a silent call open, and this one was silent the longest"
_LOOK_SECONDS = 0.05
# While the budget cannot be exceeded, scans are this rare and only forget closed connections.
_IDLE_LOOK_SECONDS = 10.0
_MOST_TIME_LOOKING = 0.1  # Scans may take at most this share of the front's time.
_OVERHEAD_BYTES, _OVERHEAD_SHARE = 512, 0.01  # These allow for a message's headers, frames and TLS records.


class _Peer:
    """One connection. The connection limiter drops it as it would a slow upload over HTTP."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        # The calls that are waiting for a message, each with the time when it began to wait.
        self.reads: dict[asyncio.Timeout, float] = {}
        self.refusal = NO_ROOM_FOR_A_BODY  # The message that a refused call gets.
        self.handed_over = 0.0  # The bytes that gRPC has delivered since the last scan.
        self._received = self._held = 0
        self._kept_up_until = 0.0

    def note(self, received: int, now: float) -> None:
        """Takes the connection's total of received bytes. A smaller total means that it has reconnected."""
        new = received - self._received if received >= self._received else received
        self._held = max(0, min(int(self._held + new - self.handed_over), self.most_bytes))
        self._received, self.handed_over = received, 0
        started = next(iter(self.reads.values()), now)
        self._kept_up_until = min(now, max(self._kept_up_until, started) + new / SLOW_CLIENT_BYTES)

    @property
    def most_bytes(self) -> int:
        return len(self.reads) * self.max_bytes

    def uploaded_bytes(self) -> int:
        return max(0, min(int(self._held - self.handed_over), self.most_bytes))

    def seconds_behind(self) -> float | None:
        return time.monotonic() - self._kept_up_until

    def unread_bytes(self) -> int:
        return 0

    def refuse_the_newest(self) -> None:
        self.reads.popitem()[0].reschedule(0)

    def drop(self) -> None:
        while self.reads:
            self.refuse_the_newest()


class Arrivals:
    """The messages that are arriving at one port."""

    def __init__(self, max_bytes: int, budget: int, max_waiting: int) -> None:
        """At most `max_waiting` connections may have a silent call, since gRPC never closes those itself."""
        self._max_waiting = max_waiting
        self._waiting: OrderedDict[_Peer, None] = (
            OrderedDict()
        )  # The connection that has been silent the longest comes first.
        self._max_bytes, self._budget = max_bytes, max(budget, max_bytes)
        self._peers: dict[str, _Peer] = {}
        self._reads = 0
        self._counted: list[_Peer] = []
        self._counted_bytes = 0

    async def wait_for(self, client: Awaitable[Any], context: Any, is_a_read: bool = True) -> Any:
        """Awaits the call's next message, or its client's leaving. The call may be aborted to make room."""
        if (peer := self._peers.get(name := context.peer())) is None:
            peer = self._peers[name] = _Peer(self._max_bytes)
        self._waiting[peer], peer.refusal = None, NO_ROOM_FOR_A_BODY
        self._waiting.move_to_end(peer)
        if len(self._waiting) > self._max_waiting:
            quietest, _ = self._waiting.popitem(last=False)
            quietest.refusal = _TOO_MANY_SILENT
            quietest.drop()
        self._reads += is_a_read
        try:
            async with asyncio.timeout(None) as refusal:
                peer.reads[refusal] = time.monotonic()
                message = await client
        except TimeoutError:
            message = _REFUSED
        finally:
            self._reads -= is_a_read
            peer.reads.pop(refusal, None)
            if not peer.reads:
                self._waiting.pop(peer, None)
        if message is _REFUSED:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, peer.refusal)
        if isinstance(message, bytes):
            peer.handed_over += len(message) * (1 + _OVERHEAD_SHARE) + _OVERHEAD_BYTES
        return message

    @contextlib.contextmanager
    def watching(self, port: int) -> Iterator[None]:
        task = asyncio.create_task(self._watch(port))
        try:
            yield
        finally:
            task.cancel()
            self._count([])

    async def _watch(self, port: int) -> None:
        looked_at = pause = 0.0
        while True:
            await asyncio.sleep(max(_LOOK_SECONDS, pause))
            now, others = time.monotonic(), CONNECTION_LIMITER.arriving_bytes - self._counted_bytes
            may_be_over = self._reads and others + self._reads * self._max_bytes > self._budget
            is_due = self._peers and now - looked_at > _IDLE_LOOK_SECONDS
            if self._counted_bytes or is_due or (may_be_over and self._has_a_lingering_read(now)):
                with contextlib.suppress(OSError):  # The scan itself needs a free descriptor.
                    self._look(bytes_received(port), now)
                looked_at = now
            pause = (time.monotonic() - now) / _MOST_TIME_LOOKING

    def _has_a_lingering_read(self, now: float) -> bool:
        starts = (next(iter(peer.reads.values())) for peer in self._peers.values() if peer.reads)
        return now - min(starts, default=now) > _LOOK_SECONDS / 2

    def _look(self, received: dict[tuple[str, int], int], now: float) -> None:
        for name, peer in list(self._peers.items()):
            if total := received.get(address_of(name)):
                peer.note(total, now)
            elif not peer.reads:
                del self._peers[name]
        holding = sorted(filter(_Peer.uploaded_bytes, self._peers.values()), key=_Peer.uploaded_bytes)
        self._count(holding)
        if (
            excess := CONNECTION_LIMITER.arriving_bytes - self._budget
        ) <= 0 or CONNECTION_LIMITER.free_uploads(excess):
            return
        # As over HTTP, small messages may fill twice the budget. The messages nearest to completion are kept.
        excess = self._count(holding) - self._budget
        for peer in sorted(holding, key=lambda each: each.uploaded_bytes() <= MB):
            while (held := peer.uploaded_bytes()) and excess > (0 if held > MB else self._budget):
                peer.refuse_the_newest()
                excess -= held - peer.uploaded_bytes()
        self._count(holding)

    def _count(self, holding: list[_Peer]) -> int:
        """Reports these peers to the connection limiter, and returns the bytes arriving on all ports."""
        CONNECTION_LIMITER.grpc_uploads.difference_update(self._counted)
        CONNECTION_LIMITER.grpc_uploads.update(holding)
        before, self._counted_bytes = self._counted_bytes, sum(map(_Peer.uploaded_bytes, holding))
        CONNECTION_LIMITER.arriving_bytes += self._counted_bytes - before
        self._counted = holding
        return CONNECTION_LIMITER.arriving_bytes
