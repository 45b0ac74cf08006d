"""A streamed reply on its way from a worker to a client."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable

from haizen.core.errors import Cancelled, HaizenError
from haizen.core.messages import Result
from haizen.core.settings import MB, STREAM_STALL_SECONDS

_MAX_BUFFERED_BYTES = 1 * MB
_BYTES_PER_CHUNK = 64  # Its own weight, so that empty chunks are bounded too.


class Stream:
    """While the client lags, `hold(True)` stops the worker. A client that stops reading is given up on."""

    def __init__(self, hold: Callable[[bool], None], abandon: Callable[[HaizenError], None]) -> None:
        self._hold, self._abandon = hold, abandon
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
        if self._bytes > _MAX_BUFFERED_BYTES:
            self._hold(True)
            self._stall = self._stall or self._give_up_later()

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
            if self._stall:
                self._stall.cancel()
                self._stall = self._give_up_later()
            yield chunk

    def _give_up_later(self) -> asyncio.TimerHandle:
        error = Cancelled(f"the client read nothing for {STREAM_STALL_SECONDS:g} s")
        return asyncio.get_running_loop().call_later(STREAM_STALL_SECONDS, self._abandon, error)

    def _release(self) -> None:
        if self._stall:
            self._stall.cancel()
            self._stall = None
            self._hold(False)
