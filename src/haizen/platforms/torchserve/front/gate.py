"""What every one of TorchServe's HTTP routes does around its own work."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from urllib.parse import parse_qsl

from haizen.core.errors import HaizenError
from haizen.core.messages import Headers, Result, header
from haizen.platforms.torchserve.errors import Refusal, error_reply
from haizen.platforms.torchserve.front.tokens import Kind, Tokens
from haizen.server.scheduler.endpoint import Endpoint
from haizen.server.telemetry.request_trace import unique_request_id
from haizen.server.transport.bodies import BodyReader, send_answer, size_and_timeout
from haizen.server.transport.http.exchange import Exchange
from haizen.server.transport.routing import Route

_NOT_CACHED = [
    (b"pragma", b"no-cache"),
    (b"cache-control", b"no-cache; no-store, must-revalidate, private"),
    (b"expires", b"Thu, 01 Jan 1970 00:00:00 UTC"),
]


@dataclass(slots=True)
class Visit:
    exchange: Exchange
    request_id: bytes
    body: bytes = b""
    endpoint: Endpoint | None = None  # A route that predicts sets this for the endpoint's metrics.

    @property
    def method(self) -> str:
        return self.exchange.method

    def part(self, name: str) -> str:
        return self.exchange.parts.get(name, "")

    def query(self) -> list[tuple[str, str]]:
        return parse_qsl(self.exchange.query.decode(errors="replace"), keep_blank_values=True)


Answer = Callable[[Visit], Awaitable[Result]]


def no_such_route() -> Refusal:
    return Refusal(404, "ResourceNotFound", "Requested resource is not found, please refer to API document.")


def no_such_workflow(name: str) -> Refusal:
    return Refusal(404, "WorkflowNotFound", f"Workflow not found: {name}")


def no_such_method() -> Refusal:
    return Refusal(405, "MethodNotAllowed", "Requested method is not allowed, please refer to API document.")


@dataclass
class Gate:
    bodies: BodyReader
    tokens: Tokens | None = None
    cors: Headers = field(default_factory=list)
    # Takes the request, the reply's status and the seconds that it took.
    on_reply: Callable[[Exchange, int, float], None] = lambda exchange, status, seconds: None

    def route(self, path: str, key: Kind | None, answer: Answer) -> Route:
        """Returns a route for every method, so that a wrong one gets TorchServe's own error."""

        async def handler(exchange: Exchange) -> None:
            started = time.monotonic()
            visit = Visit(exchange, unique_request_id())
            try:
                is_preflight = self._admit(exchange, key)
                visit.body = await self.bodies.read(exchange)
                result = Result(200, [], b"") if is_preflight else await answer(visit)
            except HaizenError as error:
                result = error_reply(error.with_traceback(None))
            own = [(b"x-request-id", visit.request_id), *_NOT_CACHED, *self.cors]
            if result.headers and (taken := {name for name, _ in result.headers}) != {b"content-type"}:
                own = [pair for pair in own if pair[0] not in taken]
            result = result._replace(headers=result.headers + own)
            status = await send_answer(exchange, result)
            self.on_reply(exchange, status, time.monotonic() - started)
            if visit.endpoint:
                visit.endpoint.record(status, time.monotonic() - started)

        return Route("*", path, handler)

    def _admit(self, exchange: Exchange, key: Kind | None) -> bool:
        """Checks the size and the key. Returns True for a CORS preflight, which cannot carry a key."""
        headers = exchange.headers
        self.bodies.check_size(size_and_timeout(headers, 0)[0])
        if self.cors and exchange.method == "OPTIONS" and header(headers, b"access-control-request-method"):
            return True
        if self.tokens and key:
            self.tokens.check(key, header(headers, b"authorization"))
        return False

    def the_rest(self, key: Kind | None) -> Route:
        async def refuse(visit: Visit) -> Result:
            raise no_such_route()

        return self.route("/{rest:path}", key, refuse)
