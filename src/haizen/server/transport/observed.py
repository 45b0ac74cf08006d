"""Record each HTTP request's id, trace and status. It is used only if telemetry is on."""

from haizen.core.errors import Cancelled
from haizen.server.telemetry.observer import Observer
from haizen.server.transport.http.exchange import Exchange
from haizen.server.transport.routing import Profile


class Observed:
    def __init__(self, profile: Profile, observer: Observer) -> None:
        self._profile, self._observer = profile, observer

    async def __call__(self, exchange: Exchange) -> None:
        # The query is left out, since some clients put a key there.
        request_trace = self._observer.begin(
            exchange.line.scheme, exchange.method, exchange.path, exchange.headers
        )
        request_trace.client = exchange.line.client[0] if exchange.line.client else None
        exchange.request_id = request_trace.request_id.encode()
        try:
            await self._profile(exchange)
        except Exception:
            request_trace.status = 500
            raise
        finally:
            request_trace.status = request_trace.status or exchange.status or Cancelled.status
            request_trace.has_failed = request_trace.status >= 500
            request_trace.route = exchange.route
            self._observer.end(request_trace)
