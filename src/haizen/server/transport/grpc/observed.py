"""Record each gRPC call's request id, trace and status. It is used only if telemetry is on."""

import asyncio
import contextlib
import inspect
from collections.abc import AsyncIterator, Iterator
from typing import Any
from urllib.parse import unquote

import grpc

from haizen.server.telemetry.observer import Observer
from haizen.server.telemetry.request_trace import REQUEST_ID
from haizen.server.transport.grpc.calls import headers_of, set_trailer
from haizen.server.transport.grpc.wrapping import WrappedService

_Code = grpc.StatusCode
_BY_NUMBER = {code.value[0]: code for code in _Code}
# OpenTelemetry's conventions count these codes as the server's errors.
_THE_SERVERS_FAULT = {
    _Code.UNKNOWN, _Code.DEADLINE_EXCEEDED, _Code.UNIMPLEMENTED, _Code.INTERNAL, _Code.UNAVAILABLE,
    _Code.DATA_LOSS,
}  # fmt: skip
_FORMS = ("unary_unary", "unary_stream", "stream_unary", "stream_stream")


class GrpcObserved(WrappedService):
    def __init__(self, service: Any, observer: Observer) -> None:
        super().__init__(service)
        self._observer = observer

    def _wrapped(self, handler: Any, method: str) -> Any:
        (form,) = (name for name in _FORMS if getattr(handler, name))
        answer = getattr(handler, form)

        async def returning(request: Any, context: Any) -> Any:
            with self._following(method, context):
                return await answer(request, context)

        async def yielding(request: Any, context: Any) -> AsyncIterator[Any]:
            with self._following(method, context):
                async with contextlib.aclosing(answer(request, context)) as replies:
                    async for reply in replies:
                        yield reply

        return handler._replace(**{form: yielding if inspect.isasyncgenfunction(answer) else returning})

    @contextlib.contextmanager
    def _following(self, method: str, context: Any) -> Iterator[None]:
        request_trace = self._observer.begin("grpc", "POST", method, headers_of(context))
        request_trace.client = (
            unquote(context.peer()).partition(":")[2].rpartition(":")[0].strip("[]") or None
        )
        # The id goes in a trailer, because a client never retries a call once it has received headers.
        set_trailer(context, REQUEST_ID.decode(), request_trace.request_id)
        otherwise = _Code.UNKNOWN
        try:
            yield
            otherwise = _Code.OK
        except (asyncio.CancelledError, GeneratorExit):
            otherwise = _Code.CANCELLED
            raise
        finally:
            code = _BY_NUMBER.get(context.code(), context.code())
            code = otherwise if code in (None, _Code.OK) else code
            request_trace.grpc_status, request_trace.has_failed = code.name, code in _THE_SERVERS_FAULT
            self._observer.end(request_trace)
