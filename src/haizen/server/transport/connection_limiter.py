"""When descriptors or memory run short, drop the clients that have kept the server waiting the longest."""

import asyncio
import contextlib
import heapq
import operator
import resource
import time
from collections.abc import Callable, Iterable
from typing import Protocol

from haizen.core.settings import MAX_UNREAD_REPLY_BYTES

# Clients may not take the reserved descriptors. A worker of Python code needs about 140 while it starts.
_RESERVED, _LEAST_SHARE_FOR_CLIENTS = 320, 0.5
# This share of the clients is dropped together, so that a scan of all clients is rare.
_DROPPED_AT_ONCE = 1 / 32
_RETRY_SECONDS = 0.1  # The pause after a scan that found no client to drop.
_SLOW_SECONDS = 1.0  # Only a client that is further behind than this is dropped to free memory.


class Client(Protocol):
    def seconds_behind(self) -> float | None:
        """Returns how long the client has been idle or slow, or None while it waits for the server."""
        ...

    def uploaded_bytes(self) -> int:
        """Returns the bytes held for a body that is still arriving."""
        ...

    def unread_bytes(self) -> int: ...

    def drop(self) -> None: ...


class ConnectionLimiter:
    """Tracks the clients of all ports together, since they share this process's descriptors and memory."""

    def __init__(self) -> None:
        self.clients: dict[int, Client] = {}  # The keys are descriptors.
        self.grpc_uploads: set[Client] = set()
        self.arriving_bytes = 0  # The total size of the bodies and messages that are still arriving.
        self._unread: dict[Client, int] = {}
        self._unread_bytes = 0
        self._unread_timer: asyncio.TimerHandle | None = None
        self._in_vain_at: dict[str, float] = {}
        self._has_freed_uploads_at = 0.0
        self._read_the_limit()

    def allow_many(self) -> None:
        """Raises the limit on descriptors, since the usual 1,024 is below what the queues admit."""
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with contextlib.suppress(ValueError, OSError):
            wanted = 65536 if hard == resource.RLIM_INFINITY else min(hard, 65536)
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
        self._read_the_limit()

    def _read_the_limit(self) -> None:
        """Sets the thresholds.

        The kernel gives out the lowest free descriptor, so a high one shows scarcity.
        """
        self.descriptors = limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0] & 0x7FFFFFFF
        self.high_descriptor = max(limit - _RESERVED, int(limit * _LEAST_SHARE_FOR_CLIENTS))
        self._last_descriptor = limit - (limit - self.high_descriptor) // 2

    @property
    def is_large(self) -> bool:
        """Returns whether there are enough clients to be the cause of a shortage of descriptors."""
        return len(self.clients) > self.high_descriptor // 4

    def has_room_for(self, descriptor: int) -> bool:
        """Returns whether a new connection may stay. It may drop other clients to make room."""
        if descriptor >= self._last_descriptor:
            return self.free_descriptors()
        if descriptor >= self.high_descriptor and self.is_large:
            self.free_descriptors()
        return True

    def free_descriptors(self) -> bool:
        """Drops the clients that are furthest behind, and returns whether there were any."""
        if self._was_just_in_vain("descriptors"):
            return False
        count = 1 + int(len(self.clients) * _DROPPED_AT_ONCE)
        furthest = heapq.nlargest(count, _behind(self.clients.values()), key=operator.itemgetter(0))
        # If some client is far behind, one that has only just connected is spared.
        for seconds, client in furthest:
            if seconds >= min(furthest[0][0], _SLOW_SECONDS):
                client.drop()
        return self._note("descriptors", bool(furthest))

    def free_uploads(self, wanted: int) -> bool:
        """Drops slow uploads, and returns whether that freed `wanted` bytes."""
        if time.monotonic() - self._has_freed_uploads_at < _RETRY_SECONDS:
            return True  # Uploads were just dropped, and their handlers have yet to free the bytes.
        if self._was_just_in_vain("uploads"):
            return False
        uploading = [each for each in (*self.clients.values(), *self.grpc_uploads) if each.uploaded_bytes()]
        if has_freed := _drop_the_slow(uploading, wanted, lambda each: each.uploaded_bytes()):
            self._has_freed_uploads_at = time.monotonic()
        return self._note("uploads", has_freed)

    def note_unread(self, client: Client, size: int) -> None:
        """Records that `size` bytes of replies wait in this process for the client to read them."""
        self._unread_bytes += size - self._unread.pop(client, 0)
        if size:
            self._unread[client] = size
            if self._unread_bytes > MAX_UNREAD_REPLY_BYTES and not self._unread_timer:
                self._free_unread()

    def _free_unread(self) -> None:
        self._unread = {each: each.unread_bytes() for each in self._unread}
        self._unread_bytes, self._unread_timer = sum(self._unread.values()), None
        if (excess := self._unread_bytes - MAX_UNREAD_REPLY_BYTES) > 0:
            self._unread_timer = asyncio.get_running_loop().call_later(_RETRY_SECONDS, self._free_unread)
            _drop_the_slow(list(self._unread), excess, self._unread.__getitem__)

    def _was_just_in_vain(self, search: str) -> bool:
        return time.monotonic() - self._in_vain_at.get(search, -_RETRY_SECONDS) < _RETRY_SECONDS

    def _note(self, search: str, has_found: bool) -> bool:
        if not has_found:
            self._in_vain_at[search] = time.monotonic()
        return has_found


def _behind(clients: Iterable[Client]) -> list[tuple[float, Client]]:
    return [(seconds, each) for each in clients if (seconds := each.seconds_behind()) is not None]


def _drop_the_slow(clients: list[Client], wanted: int, size_of: Callable[[Client], int]) -> bool:
    """Drops the largest slow clients first, so that few go. Returns whether `wanted` bytes were freed."""
    slow = [client for seconds, client in _behind(clients) if seconds > _SLOW_SECONDS]
    for client in sorted(slow, key=size_of, reverse=True):
        if wanted <= 0:
            break
        wanted -= size_of(client)
        client.drop()
    return wanted <= 0


CONNECTION_LIMITER = ConnectionLimiter()
