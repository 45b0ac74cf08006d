"""What gRPC services share: errors as statuses, and calls that carry their deadline to a deployment."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from typing import Any
from urllib.parse import quote

import grpc

from haizen.core.errors import Cancelled, HaizenError
from haizen.core.messages import VERSION_HEADER, Headers, Request, Result, notices_in
from haizen.server.scheduler.deployment import Deployment
from haizen.server.scheduler.endpoint import Endpoint
from haizen.server.scheduler.queue import QueuedRequest

_Code = grpc.StatusCode
_CODES = {
    400: _Code.INVALID_ARGUMENT, 401: _Code.UNAUTHENTICATED, 403: _Code.PERMISSION_DENIED,
    404: _Code.NOT_FOUND, 409: _Code.ALREADY_EXISTS, 412: _Code.FAILED_PRECONDITION,
    413: _Code.RESOURCE_EXHAUSTED, 429: _Code.RESOURCE_EXHAUSTED, 499: _Code.CANCELLED,
    501: _Code.UNIMPLEMENTED, 503: _Code.UNAVAILABLE, 504: _Code.DEADLINE_EXCEEDED,
}  # fmt: skip
_MAX_DETAILS_BYTES = 1024  # An error's details travel in a header, whose size clients limit.

# A method takes the request's bytes and gRPC's context, and returns a message or its bytes.
Unary = Callable[[bytes, Any], Awaitable[Any]]
Streaming = Callable[[AsyncIterator[bytes], Any], AsyncIterator[Any]]


class Failed(HaizenError):
    """A worker's error, on its way to a client."""

    def __init__(self, result: Result) -> None:
        super().__init__(result.body.decode(errors="replace"))
        self.status = result.status


def service(name: str, unary: Mapping[str, Unary], streaming: Mapping[str, Streaming] = {}) -> Any:
    handlers: dict[str, Any] = {
        method: grpc.unary_unary_rpc_method_handler(_with_statuses(answer), response_serializer=_serialized)
        for method, answer in unary.items()
    }
    for method, answers in streaming.items():
        handlers[method] = grpc.stream_stream_rpc_method_handler(answers, response_serializer=_serialized)
    return grpc.method_handlers_generic_handler(name, handlers)


def _serialized(message: Any) -> bytes:
    return message if isinstance(message, bytes) else message.SerializeToString()


def status_of(error: HaizenError) -> tuple[grpc.StatusCode, str]:
    code = _CODES.get(error.status, _Code.INVALID_ARGUMENT if error.status < 500 else _Code.INTERNAL)
    return code, str(error).encode(errors="replace")[:_MAX_DETAILS_BYTES].decode(errors="ignore")


def _with_statuses(answer: Unary) -> Unary:
    async def handler(body: bytes, context: Any) -> Any:
        try:
            return await answer(body, context)
        except HaizenError as error:
            code, details = status_of(error)
        context.set_code(code)
        context.set_details(details)
        return b""

    return handler


def headers_of(context: Any) -> Headers:
    pairs = context.invocation_metadata() or ()
    return [(name.encode(), value.encode()) for name, value in pairs if isinstance(value, str)]


def set_trailer(context: Any, name: str, value: str) -> None:
    others = [pair for pair in context.trailing_metadata() or () if pair[0] != name]
    context.set_trailing_metadata([*others, (name, value)])


async def result_unless_cancelled(queued: QueuedRequest, deployment: Deployment) -> Result:
    """gRPC cancels the call's task when its client leaves or its deadline passes."""
    try:
        return await asyncio.shield(queued.result)
    except asyncio.CancelledError:
        deployment.abandon(queued, Cancelled("the client left"))
        queued.result.exception()  # Reading the exception keeps asyncio from logging it as never retrieved.
        raise


async def ask(endpoint: Endpoint, deployment: Deployment, request: Request, context: Any) -> Result:
    """Returns the model's answer to a request, and raises a HaizenError for any failure."""
    with recorded(endpoint):
        left = context.time_remaining()
        queued = deployment.submit(
            request, min(deployment.limits.timeout, float("inf") if left is None else left)
        )
        result = await result_unless_cancelled(queued, deployment)
        if deployment.names_its_version:
            set_trailer(context, VERSION_HEADER.decode(), quote(deployment.version))
        if result.has_failed:
            raise Failed(result)
        for name, notice in notices_in(result.headers):
            set_trailer(context, name.decode(), notice.decode())
        return result


@contextlib.contextmanager
def recorded(endpoint: Endpoint) -> Iterator[None]:
    started, status = time.monotonic(), Cancelled.status
    try:
        yield
        status = 200
    except HaizenError as error:
        status = error.status
        raise
    finally:
        endpoint.record(status, time.monotonic() - started)
