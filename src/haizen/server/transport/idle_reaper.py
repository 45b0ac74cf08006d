"""Keep descriptors free of the connections that no Python code sees: gRPC's, and those in a TLS handshake."""

import asyncio
import contextlib
import os
import socket
import stat
import struct
import sys
from collections import Counter
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any
from urllib.parse import unquote

from haizen.server.transport.connection_limiter import CONNECTION_LIMITER

_LOOK_SECONDS = 0.05
_SAMPLE, _DROPPED_SHARE = 1024, 1 / 4
_NEARLY = 7 / 8  # Of the descriptors. The rest is for those that arrive between two looks.
_FRESH_MILLISECONDS = 250  # A connection with traffic so recent is left alone.
_QUIET_FOR = struct.Struct("44x I 4x I")  # In Linux's tcp_info: milliseconds since it sent, and received.
_RECEIVED = struct.Struct("128x Q")  # There too: the bytes that it has received.
_IS_COUNTED = ContextVar("is_counted", default=False)  # The gRPC call in progress.
_NOTHING_MORE = contextlib.nullcontext()


class IdleReaper:
    def __init__(self) -> None:
        self.ports: Counter[int] = Counter()
        self._waiting: dict[str, int] = {}  # Calls that are being answered, by gRPC's name for their peer.
        self._next = 0

    def answering(self, context: Any) -> contextlib.AbstractContextManager[None]:
        """That call's connection is quiet because it waits for us."""
        return _NOTHING_MORE if _IS_COUNTED.get() else self._counting(context.peer())

    @contextlib.contextmanager
    def _counting(self, peer: str) -> Iterator[None]:
        waiting = self._waiting
        waiting[peer] = waiting.get(peer, 0) + 1
        _IS_COUNTED.set(True)
        try:
            yield
        finally:
            _IS_COUNTED.set(False)
            if count := waiting.pop(peer) - 1:
                waiting[peer] = count

    @contextlib.contextmanager
    def watching(self, port: int) -> Iterator[None]:
        self.ports[port] += 1
        if self.ports.total() == 1:
            self._task = asyncio.create_task(self._watch())
        try:
            yield
        finally:
            self.ports -= Counter([port])
            if not self.ports:
                self._task.cancel()

    async def _watch(self) -> None:
        if sys.platform == "linux":
            with socket.socket() as spare:  # Held, since there may be no other to take.
                while True:
                    await asyncio.sleep(_LOOK_SECONDS)
                    taken = _lowest_free(spare) / CONNECTION_LIMITER.high_descriptor
                    if CONNECTION_LIMITER.is_large and (taken < 1 or CONNECTION_LIMITER.free_descriptors()):
                        continue
                    if taken >= _NEARLY:
                        self._drop_the_quietest(spare.fileno())

    def bytes_received(self, port: int) -> dict[tuple[str, int], int]:
        """What each connection to that port has received since it began, by its peer's address."""
        received: dict[tuple[str, int], int] = {}
        if sys.platform != "linux":
            return received
        with socket.socket() as spare:
            descriptors = set(map(int, os.listdir("/proc/self/fd")))  # noqa: PTH208
            for descriptor in descriptors - {*CONNECTION_LIMITER.clients, spare.fileno()}:
                with (
                    contextlib.suppress(OSError, struct.error),
                    _copy_of(descriptor, spare.fileno()) as found,
                ):
                    if found.family in (socket.AF_INET, socket.AF_INET6) and found.getsockname()[1] == port:
                        host, its_port = found.getpeername()[:2]
                        info = found.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _RECEIVED.size)
                        (received[host.removeprefix("::ffff:"), its_port],) = _RECEIVED.unpack(info)
        return received

    def _drop_the_quietest(self, spare: int) -> None:
        limit = CONNECTION_LIMITER.descriptors
        every = (*range(self._next, limit), *range(min(self._next, limit)))
        sample = [each for each in every if each not in CONNECTION_LIMITER.clients and each != spare][
            :_SAMPLE
        ]
        self._next = sample[-1] + 1
        waiting = {address_of(peer) for peer in self._waiting}
        quiet = sorted((self._quiet_for(each, spare, waiting), each) for each in sample)
        quiet = [(time, each) for time, each in quiet if time > _FRESH_MILLISECONDS]
        for _, descriptor in quiet[-1 - int(len(quiet) * _DROPPED_SHARE) :]:
            self._quiet_for(descriptor, spare, waiting, then_drop=True)

    def _quiet_for(
        self, descriptor: int, spare: int, waiting: set[tuple[str, int]], then_drop: bool = False
    ) -> int:
        """0 for what is no such connection. Its owner closes one that is dropped, on finding it ended."""
        with contextlib.suppress(OSError), _copy_of(descriptor, spare) as found:
            if found.family in (socket.AF_INET, socket.AF_INET6) and found.getsockname()[1] in self.ports:
                host, port = found.getpeername()[:2]
                info = found.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _QUIET_FOR.size)
                time = 0 if (host.removeprefix("::ffff:"), port) in waiting else min(_QUIET_FOR.unpack(info))
                if then_drop and time > _FRESH_MILLISECONDS:
                    found.shutdown(socket.SHUT_RDWR)
                return int(time)
        return 0


@contextlib.contextmanager
def _copy_of(descriptor: int, spare: int) -> Iterator[socket.socket]:
    """gRPC's threads may close and reuse the original at any time."""
    if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
        raise OSError  # Closing a copy of a file's descriptor would drop its locks.
    os.dup2(descriptor, spare, inheritable=False)
    try:
        found = socket.socket(fileno=spare)
        try:
            yield found
        finally:
            found.detach()
    finally:
        os.dup2(2, spare, inheritable=False)


def _lowest_free(any_open: socket.socket) -> int:
    try:
        lowest_free = os.dup(any_open.fileno())
    except OSError:
        return CONNECTION_LIMITER.descriptors
    os.close(lowest_free)
    return lowest_free


def address_of(peer: str) -> tuple[str, int]:
    host, _, port = unquote(peer).partition(":")[2].rpartition(":")
    return host.strip("[]"), int(port) if port.isdigit() else 0


UNSEEN = IdleReaper()
