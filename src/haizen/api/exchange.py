"""Read a request's body within limits, have a deployment answer it, and send the result."""

import asyncio
import contextlib
from collections.abc import Collection

from starlette.types import Receive, Scope, Send

from haizen.api.connection import SCOPE_KEY, Connection
from haizen.api.crowd import CROWD
from haizen.core.errors import BadInput, Cancelled, HaizenError, Overloaded, TooLarge, UnsupportedMedia
from haizen.core.messages import EVENT_STREAM, Headers, Rest, Result, error_result, header
from haizen.core.settings import MB, Limits
from haizen.serving.deployment import Deployment
from haizen.serving.queue import Job

IS_READ = "haizen.is_read"  # In the scope of a request whose body was read before it reached its route.
_LINGER_SECONDS = 5.0
_ROOM_FOR_SMALL_BODIES = 64 * MB  # Beyond twice the budget.


class BodyReader:
    """Bounds each body, and all large bodies still arriving taken together."""

    _arriving = 0  # Across all readers, since they share this process's memory.

    def __init__(self, limits: Limits, setting: str = "--max-body-mb") -> None:
        self._limit, self._setting = limits.body_bytes, setting
        self._budget = max(limits.queue_bytes, limits.body_bytes)

    def check_size(self, size: int, at_least: bool = False) -> None:
        if size > self._limit:
            has = "is" if at_least else f"has {size:,} bytes, which is"
            raise TooLarge(f"the body {has} over the limit of {self._limit / MB:g} MB ({self._setting})")

    async def read(self, receive: Receive) -> bytes:
        chunks: list[bytes] = []
        size = 0
        try:
            message = await receive()
            while message["type"] == "http.request":
                chunks.append(message["body"])
                size += len(chunks[-1])
                BodyReader._arriving += len(chunks[-1])
                self.check_size(size, at_least=True)
                if not message["more_body"]:
                    return b"".join(chunks)
                if (excess := BodyReader._arriving - self._budget) > 0:
                    has_room = CROWD.free_uploads(excess)
                    if not has_room and (size > MB or excess > self._budget + _ROOM_FOR_SMALL_BODIES):
                        raise Overloaded("too many large bodies are arriving at once; try again soon")
                message = await receive()
        finally:
            BodyReader._arriving -= size
        raise Cancelled("the client left")


def size_and_timeout(
    headers: Headers, timeout: float, encodings: Collection[bytes] = ()
) -> tuple[int, float]:
    """What a request declares. `encodings` are the compressions that its route reads."""
    size = 0
    for name, value in headers:
        if name == b"content-length":
            size = int(value)
        elif name == b"x-request-timeout":
            timeout = min(timeout, _seconds(value))
        elif name == b"content-encoding" and value.lower() not in (b"identity", *encodings):
            raise UnsupportedMedia(f"the body is {value[:20].decode('latin-1')!r}-encoded; send it as it is")
    return size, timeout


def _seconds(value: bytes) -> float:
    with contextlib.suppress(ValueError):
        if float(value) > 0:
            return float(value)
    raise BadInput(f"X-Request-Timeout must be seconds above 0; got {value[:20].decode('latin-1')!r}")


async def result_of(job: Job, deployment: Deployment, connection: Connection) -> Result:
    """The job is given up if the client leaves."""
    try:
        connection.watch(lambda: deployment.abandon(job, Cancelled("the client left")))
        return await job.result
    finally:
        connection.on_lost = None


async def send_answer(scope: Scope, send: Send, result: Result) -> int:
    """Sends a result that may be streamed, and returns the status that it ended with."""
    connection: Connection = scope[SCOPE_KEY]
    if result.rest is None:
        connection.writer.body_follows = True
        await send_result(send, result)
        return result.status
    try:
        connection.watch(result.rest.close)
        connection.show_progress()
        return await _send_stream(send, result, result.rest, connection)
    finally:
        connection.on_lost = None
        result.rest.close()


async def _send_stream(send: Send, first: Result, rest: Rest, connection: Connection) -> int:
    await send({"type": "http.response.start", "status": first.status, "headers": first.headers})
    await send({"type": "http.response.body", "body": first.body, "more_body": True})
    async for chunk in rest:
        await send({"type": "http.response.body", "body": chunk, "more_body": True})
    if rest.failure is None:
        await send({"type": "http.response.body", "body": b""})
        return first.status
    failure = error_result(rest.failure) if isinstance(rest.failure, HaizenError) else rest.failure
    if header(first.headers, b"content-type").startswith(EVENT_STREAM):
        event = b"event: error\ndata: %s\n\n" % failure.body.replace(b"\n", b"")
        await send({"type": "http.response.body", "body": event})
    else:
        connection.cut_off()
    return failure.status


async def send_result(send: Send, result: Result, more_body: bool = False) -> None:
    headers = [*result.headers, (b"content-length", b"%d" % len(result.body))]
    await send({"type": "http.response.start", "status": result.status, "headers": headers})
    await send({"type": "http.response.body", "body": result.body, "more_body": more_body})


async def refuse_unread(scope: Scope, receive: Receive, send: Send, result: Result) -> None:
    """Answer at once, then discard what the client is still sending.

    Closing on unread data resets the connection, and a client that is still writing would never see why.
    """
    headers = scope["headers"]
    has_no_body = header(headers, b"content-length") in (b"", b"0") and not header(
        headers, b"transfer-encoding"
    )
    if has_no_body or IS_READ in scope or scope[SCOPE_KEY].has_all_of(scope):
        await send_result(send, result)
        return
    await send_result(send, result._replace(headers=[*result.headers, (b"connection", b"close")]), True)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_LINGER_SECONDS):
            while (await receive()).get("more_body"):
                pass
    await send({"type": "http.response.body", "body": b""})
