"""A streamed reply on its way from a worker to a client."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable

from haizen.core.errors import Cancelled, HaizenError
from haizen.core.messages import Result
from haizen.core.settings import STREAM_BUFFER_BYTES, STREAM_STALL_SECONDS

_BYTES_PER_CHUNK = 64  # Each chunk counts this much extra, so that the number of empty chunks is bounded too.
# Socket buffers make a steady reader look as if it reads in bursts with pauses. For instance, 128 kB of
# speech lasts nearly 3 s. So each chunk that a client takes extends its deadline.
_PAUSE_SECONDS = 4.0  # A client may be this far past its deadline while others wait for its lane.
_SLOWEST_BYTES = 16_000  # A client must read this many bytes a second, which is the rate of telephone speech.
_MOST_CREDIT_SECONDS = 10.0  # This bounds the time that a client can save up from earlier chunks.
_CHECK_SECONDS = 0.25


class Stream:
    """Buffers a reply's chunks. It pauses the worker while the client lags, and drops a stalled client."""

    def __init__(
        self,
        hold: Callable[[bool], None],
        abandon: Callable[[HaizenError], None],
        do_others_wait: Callable[[], bool] = lambda: False,
    ) -> None:
        self._hold, self._abandon, self._do_others_wait = hold, abandon, do_others_wait
        # These are when the client took its last chunk, and when it must have read all that it took.
        self._read_at = self._due = 0.0
        # Until the client first lags, its chunks only fill buffers and earn no time.
        self._has_lagged = False
        self._chunks: deque[bytes] = deque()
        self._bytes = 0
        self._arrived = asyncio.Event()
        self._stall: asyncio.TimerHandle | None = None
        self.has_ended = False
        self.failure: Result | HaizenError | None = None

    def put(self, chunk: bytes) -> None:
        if self.has_ended:
            return
        self._chunks.append(chunk)
        self._bytes += len(chunk) + _BYTES_PER_CHUNK
        self._arrived.set()
        if self._bytes > STREAM_BUFFER_BYTES:
            self._hold(True)
            if not self._stall:
                self._read_at, self._has_lagged = time.monotonic(), True
                self._due = max(self._due, self._read_at)
                self._check_the_client()

    def end(self, failure: Result | HaizenError | None) -> None:
        if not self.has_ended:
            self.has_ended, self.failure = True, failure
            self._release()
            self._arrived.set()

    def close(self) -> None:
        self._abandon(Cancelled("the client left"))

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while self._chunks or not self.has_ended:
            if not self._chunks:
                self._release()
                self._arrived.clear()
                await self._arrived.wait()
                continue
            chunk = self._chunks.popleft()
            self._bytes -= len(chunk) + _BYTES_PER_CHUNK
            self._read_at = now = time.monotonic()
            credit = min(max(self._due - now, 0), _MOST_CREDIT_SECONDS) if self._has_lagged else 0
            self._due = now + credit + len(chunk) / _SLOWEST_BYTES
            yield chunk

    def _check_the_client(self) -> None:
        now = time.monotonic()
        self._stall = asyncio.get_running_loop().call_later(_CHECK_SECONDS, self._check_the_client)
        if now - self._read_at > STREAM_STALL_SECONDS:
            self._abandon(Cancelled(f"the client read nothing for {STREAM_STALL_SECONDS:g} s"))
        elif not self._do_others_wait():
            self._due = max(self._due, now)
        elif now - self._due > _PAUSE_SECONDS:
            self._abandon(Cancelled("the client stopped reading while other requests were waiting"))

    def _release(self) -> None:
        if self._stall:
            self._stall.cancel()
            self._stall = None
            self._hold(False)
