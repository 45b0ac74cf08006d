"""A listener's profile: a fixed table of routes, in which a duplicate fails start-up."""

import contextlib
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from starlette.routing import compile_path

from haizen.core.errors import HaizenError, MethodNotAllowed, NotFound, SetupError
from haizen.core.messages import Headers, Result, error_result
from haizen.server.state.keys import Need
from haizen.server.transport import cors
from haizen.server.transport.admission import Admission
from haizen.server.transport.host_guard import HostGuard
from haizen.server.transport.http.connection import Handler
from haizen.server.transport.http.exchange import Exchange


@dataclass(frozen=True)
class Route:
    method: str  # "*" matches every method that no other route of this path has.
    path: str  # Its {parameters} reach the handler in `Exchange.parts`.
    handler: Handler
    need: Need = "predict"  # What a caller's key must allow.
    # This encodes a refusal of the key, the host or the origin in the route's own protocol.
    form_of: Callable[[HaizenError], Result] = error_result
    # Where two protocols share a path, this returns the other one's route for a client that speaks it.
    for_client: Callable[[Headers], "Route | None"] | None = None


class Profile:
    """Routes a listener's requests. A path with no parameters costs one dictionary look-up."""

    def __init__(
        self, routes: Iterable[Route], guard: HostGuard | None, admission: Admission | None = None
    ) -> None:
        self._guard, self._admission = guard, admission
        self._adds_cors = bool(guard and guard.adds_cors)
        self._fixed: dict[str, dict[str, Route]] = {}
        self._patterns: dict[re.Pattern[str], dict[str, Route]] = {}
        claimed = set()
        for route in routes:
            claim = (route.method, re.sub(r"\{.*?\}", "{}", route.path))
            if claim in claimed:
                raise SetupError(f"two routes claim {route.method} {route.path}")
            claimed.add(claim)
            if "{" in route.path:
                self._patterns.setdefault(compile_path(route.path)[0], {})[route.method] = route
            else:
                self._fixed.setdefault(route.path, {})[route.method] = route

    async def __call__(self, exchange: Exchange) -> None:
        route = None
        try:
            origin = self._guard.check(exchange.headers) if self._guard else b""
            if self._adds_cors:
                exchange.cors = cors.reply_headers(origin)
                if origin and (answer := cors.preflight(exchange)):
                    exchange.reply(answer)
                    return
            route = self._find(exchange)
            exchange.route = route.path
            if origin and self._adds_cors:
                cors.check_that_a_page_may_call(route.need)
            if self._admission and self._admission.keys.must_show_one(route.need):
                await self._admission.admit(exchange, route.need)
        except HaizenError as error:
            with contextlib.suppress(NotFound, MethodNotAllowed):
                route = route or self._find(exchange)
            result = (route.form_of if route else error_result)(error.with_traceback(None))
            if isinstance(error, MethodNotAllowed):
                result.headers.append((b"allow", ", ".join(self._handlers(exchange)).encode()))
            exchange.reply(result)
        else:
            await route.handler(exchange)

    def _find(self, exchange: Exchange) -> Route:
        handlers = self._handlers(exchange)
        handler = handlers.get("GET" if exchange.method == "HEAD" else exchange.method) or handlers.get("*")
        if handler is None:
            raise MethodNotAllowed(
                f"{exchange.path[:200]} takes {' or '.join(handlers)}, not {exchange.method}"
            )
        if handler.for_client:
            return handler.for_client(exchange.headers) or handler
        return handler

    def _handlers(self, exchange: Exchange) -> dict[str, Route]:
        path = exchange.path.rstrip("/") or "/"
        if handlers := self._fixed.get(path):
            return handlers
        for pattern, handlers in self._patterns.items():
            if found := pattern.match(path):
                exchange.parts = found.groupdict()
                return handlers
        raise NotFound(f"there is no route {path[:200]!r}; /docs lists them")
