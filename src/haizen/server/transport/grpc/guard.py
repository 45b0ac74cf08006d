"""Put the check of keys in front of every method of a gRPC port."""

from collections.abc import AsyncIterator, Mapping
from typing import Any

from haizen.core.errors import HaizenError
from haizen.core.messages import header
from haizen.server.state.keys import Keys, Need
from haizen.server.transport.grpc.calls import headers_of, status_of
from haizen.server.transport.grpc.wrapping import WrappedService


class Guarded(WrappedService):
    """Checks keys before each method. `needs` maps full method names to a need, "predict" by default."""

    def __init__(self, service: Any, keys: Keys, needs: Mapping[str, Need]) -> None:
        super().__init__(service)
        self._keys, self._needs = keys, needs

    def _wrapped(self, handler: Any, method: str) -> Any:
        keys, need = self._keys, self._needs.get(method, "predict")

        async def admit(context: Any) -> None:
            try:
                if keys.must_show_one(need):
                    keys.admit(keys.bearer(header(headers_of(context), b"authorization")), need)
            except HaizenError as error:
                await context.abort(*status_of(error))

        async def each_admitted(requests: AsyncIterator[Any], context: Any) -> AsyncIterator[Any]:
            """Checks each message, since a key may be revoked or reach its rate while a stream is open."""
            async for request in requests:
                await admit(context)
                yield request

        async def unary(request: Any, context: Any) -> Any:
            await admit(context)
            return await handler.unary_unary(request, context)

        async def replies(request: Any, context: Any) -> AsyncIterator[Any]:
            await admit(context)
            async for reply in handler.unary_stream(request, context):
                yield reply

        async def both_ways(requests: AsyncIterator[Any], context: Any) -> AsyncIterator[Any]:
            async for reply in handler.stream_stream(each_admitted(requests, context), context):
                yield reply

        forms = {"unary_unary": unary, "unary_stream": replies, "stream_stream": both_ways}
        (name,) = (name for name in forms if getattr(handler, name))
        return handler._replace(**{name: forms[name]})
