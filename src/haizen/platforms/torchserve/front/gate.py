"""What every one of TorchServe's HTTP routes does around its own work."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from urllib.parse import parse_qsl

from starlette.types import Receive, Scope, Send

from haizen.api.exchange import BodyReader, refuse_unread, send_answer
from haizen.api.routing import Route
from haizen.core.errors import HaizenError
from haizen.core.messages import Headers, Result, header
from haizen.platforms.torchserve.errors import Refusal, error_reply
from haizen.platforms.torchserve.front.tokens import Kind, Tokens
from haizen.serving.endpoint import Endpoint
from haizen.serving.trail import unique_request_id

_NOT_CACHED = [
    (b"pragma", b"no-cache"),
    (b"cache-control", b"no-cache; no-store, must-revalidate, private"),
    (b"expires", b"Thu, 01 Jan 1970 00:00:00 UTC"),
]


@dataclass(slots=True)
class Visit:
    scope: Scope
    request_id: bytes
    body: bytes = b""
    endpoint: Endpoint | None = None  # Set by a route that predicts, for the endpoint's metrics.

    @property
    def method(self) -> str:
        return str(self.scope["method"])

    def part(self, name: str) -> str:
        return str(self.scope.get("path_params", {}).get(name, ""))

    def query(self) -> list[tuple[str, str]]:
        return parse_qsl(self.scope["query_string"].decode(errors="replace"), keep_blank_values=True)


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
    on_reply: Callable[[Scope, int, float], None] = lambda scope, status, seconds: None

    def route(self, path: str, key: Kind | None, answer: Answer) -> Route:
        """It takes any method, since TorchServe's own errors answer the wrong ones."""

        async def handler(scope: Scope, receive: Receive, send: Send) -> None:
            started, is_read = time.monotonic(), False
            visit = Visit(scope, unique_request_id())
            try:
                is_preflight = self._admit(scope, key)
                visit.body, is_read = await self.bodies.read(receive), True
                result = Result(200, [], b"") if is_preflight else await answer(visit)
            except HaizenError as error:
                result = error_reply(error.with_traceback(None))
            own = [(b"x-request-id", visit.request_id), *_NOT_CACHED, *self.cors]
            if result.headers and (taken := {name for name, _ in result.headers}) != {b"content-type"}:
                own = [pair for pair in own if pair[0] not in taken]
            result = result._replace(headers=result.headers + own)
            status = await send_answer(scope, send, result) if is_read else result.status
            self.on_reply(scope, status, time.monotonic() - started)
            if visit.endpoint:
                visit.endpoint.record(status, time.monotonic() - started)
            if not is_read:
                await refuse_unread(scope, receive, send, result)

        return Route("*", path, handler)

    def _admit(self, scope: Scope, key: Kind | None) -> bool:
        """Returns whether it is a browser's preflight, which cannot carry a key."""
        headers = scope["headers"]
        self.bodies.check_size(int(header(headers, b"content-length") or 0))
        if self.cors and scope["method"] == "OPTIONS" and header(headers, b"access-control-request-method"):
            return True
        if self.tokens and key:
            self.tokens.check(key, header(headers, b"authorization"))
        return False

    def the_rest(self, key: Kind | None) -> Route:
        async def refuse(visit: Visit) -> Result:
            raise no_such_route()

        return self.route("/{rest:path}", key, refuse)
