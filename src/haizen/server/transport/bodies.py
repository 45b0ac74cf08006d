"""Read a request's body within limits, have a deployment answer it, and send the result."""

import contextlib
from collections.abc import Collection, Iterator

from haizen.core.errors import BadInput, Cancelled, HaizenError, Overloaded, TooLarge, UnsupportedMedia
from haizen.core.messages import EVENT_STREAM, Headers, Rest, Result, error_result, header
from haizen.core.settings import MB, STREAM_BUFFER_BYTES, Limits
from haizen.server.scheduler.deployment import Deployment
from haizen.server.scheduler.queue import QueuedRequest
from haizen.server.transport.connection_limiter import CONNECTION_LIMITER
from haizen.server.transport.http.exchange import Exchange

NO_ROOM_FOR_A_BODY = "too many large bodies are arriving at once; try again soon"
_ROOM_FOR_SMALL_BODIES = 64 * MB  # Small bodies may take this much beyond twice the budget.


class BodyReader:
    """Limits the size of each body, and the total size of the bodies that are still arriving."""

    def __init__(self, limits: Limits, setting: str = "--max-body-mb") -> None:
        self._limit, self._setting = limits.body_bytes, setting
        self._budget = max(limits.queue_bytes, limits.body_bytes)

    def check_size(self, size: int, at_least: bool = False) -> None:
        if size > self._limit:
            has = "is" if at_least else f"has {size:,} bytes, which is"
            raise TooLarge(f"the body {has} over the limit of {self._limit / MB:g} MB ({self._setting})")

    async def read(self, exchange: Exchange) -> bytes:
        if not exchange.is_whole:
            await self._wait_for_the_rest(exchange)
        self.check_size(exchange.size, at_least=True)
        return exchange.body()

    async def _wait_for_the_rest(self, exchange: Exchange) -> None:
        size = 0
        try:
            while not exchange.is_whole:
                CONNECTION_LIMITER.arriving_bytes += exchange.size - size
                self.check_size(size := exchange.size, at_least=True)
                if size and (excess := CONNECTION_LIMITER.arriving_bytes - self._budget) > 0:
                    has_room = CONNECTION_LIMITER.free_uploads(excess)
                    if not has_room and (size > MB or excess > self._budget + _ROOM_FOR_SMALL_BODIES):
                        raise Overloaded(NO_ROOM_FOR_A_BODY)
                await exchange.more()
        finally:
            CONNECTION_LIMITER.arriving_bytes -= size


@contextlib.contextmanager
def still_arriving(body: bytes) -> Iterator[None]:
    """Counts a whole body with the arriving ones, while its route awaits something before it is queued."""
    CONNECTION_LIMITER.arriving_bytes += len(body)
    try:
        yield
    finally:
        CONNECTION_LIMITER.arriving_bytes -= len(body)


def size_and_timeout(
    headers: Headers, timeout: float, encodings: Collection[bytes] = ()
) -> tuple[int, float]:
    """Returns the size and time-out that a request declares. Its route must decode any of `encodings`."""
    size = 0
    for name, value in headers:
        if name == b"content-length":
            size = int(value)
        elif name == b"x-request-timeout":
            timeout = min(timeout, _seconds(value))
        elif name == b"content-encoding":
            _check_the_encoding(b", ".join(each for key, each in headers if key == name), encodings)
        elif name == b"transfer-encoding" and value.lower() != b"chunked":
            raise BadInput(f"Transfer-Encoding must be chunked alone; got {value[:40].decode('latin-1')!r}")
    return size, timeout


def _check_the_encoding(value: bytes, encodings: Collection[bytes]) -> None:
    if value.lower() not in (b"identity", *encodings):
        raise UnsupportedMedia(f"the body is {value[:20].decode('latin-1')!r}-encoded; send it as it is")


def _seconds(value: bytes) -> float:
    with contextlib.suppress(ValueError):
        if float(value) > 0:
            return float(value)
    raise BadInput(f"X-Request-Timeout must be seconds above 0; got {value[:20].decode('latin-1')!r}")


async def result_of(queued: QueuedRequest, deployment: Deployment, exchange: Exchange) -> Result:
    """Waits for the request's result, and abandons the request if its client leaves."""
    try:
        exchange.watch(lambda: deployment.abandon(queued, Cancelled("the client left")))
        return await queued.result
    finally:
        exchange.unwatch()


async def send_answer(exchange: Exchange, result: Result) -> int:
    """Sends a result that may be streamed, and returns the status that it ended with."""
    if result.rest is None:
        exchange.reply(result)
        return result.status
    try:
        exchange.watch(result.rest.close)
        return await _send_stream(exchange, result, result.rest)
    finally:
        exchange.unwatch()
        result.rest.close()


async def _send_stream(exchange: Exchange, first: Result, rest: Rest) -> int:
    exchange.backlog = STREAM_BUFFER_BYTES
    exchange.start(first.status, first.headers)
    await exchange.write(first.body)
    async for chunk in rest:
        await exchange.write(chunk)
    if rest.failure is None:
        exchange.end()
        return first.status
    failure = error_result(rest.failure) if isinstance(rest.failure, HaizenError) else rest.failure
    if header(first.headers, b"content-type").startswith(EVENT_STREAM):
        await exchange.write(b"event: error\ndata: %s\n\n" % failure.body.replace(b"\n", b""))
        exchange.end()
    else:
        exchange.cut_off()
    return failure.status
