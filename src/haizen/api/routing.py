"""A listener's profile: a fixed table of routes, in which a duplicate fails start-up."""

import re
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass

from starlette.routing import compile_path
from starlette.types import Receive, Scope, Send

from haizen.api.admission import Admission
from haizen.api.exchange import refuse_unread
from haizen.api.guard import HostGuard
from haizen.core.errors import HaizenError, MethodNotAllowed, NotFound, SetupError
from haizen.core.messages import Result, error_result
from haizen.serving.keys import Need

Handler = Callable[[Scope, Receive, Send], Awaitable[None]]


@dataclass(frozen=True)
class Route:
    method: str  # "*" takes those that no other route of its path does.
    path: str  # Its {parameters} reach the handler in scope["path_params"].
    handler: Handler
    need: Need = "predict"  # What a caller's key must allow.
    form_of: Callable[[HaizenError], Result] = error_result  # For a refusal of that key.


class Profile:
    """The ASGI application. A fixed path costs one dictionary look-up."""

    PATTERN_KEY = "haizen.route"  # In the scope: the path of the route that a request took.

    def __init__(
        self, routes: Iterable[Route], guard: HostGuard | None, admission: Admission | None = None
    ) -> None:
        self._guard, self._admission = guard, admission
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

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = None
        try:
            if self._guard:
                self._guard.check(scope["headers"])
            route = self._find(scope)
            scope[self.PATTERN_KEY] = route.path
            if self._admission and self._admission.keys.must_show_one(route.need):
                receive = await self._admission.admit(scope, receive, route.need)
        except HaizenError as error:
            result = (route.form_of if route else error_result)(error.with_traceback(None))
            if isinstance(error, MethodNotAllowed):
                result.headers.append((b"allow", ", ".join(self._handlers(scope)).encode()))
            await refuse_unread(scope, receive, send, result)
        else:
            await route.handler(scope, receive, send)

    def _find(self, scope: Scope) -> Route:
        handlers = self._handlers(scope)
        handler = handlers.get("GET" if scope["method"] == "HEAD" else scope["method"]) or handlers.get("*")
        if handler is None:
            raise MethodNotAllowed(
                f"{scope['path'][:200]} takes {' or '.join(handlers)}, not {scope['method']}"
            )
        return handler

    def _handlers(self, scope: Scope) -> dict[str, Route]:
        path = scope["path"].rstrip("/") or "/"
        if handlers := self._fixed.get(path):
            return handlers
        for pattern, handlers in self._patterns.items():
            if found := pattern.match(path):
                scope["path_params"] = found.groupdict()
                return handlers
        raise NotFound(f"there is no route {path[:200]!r}; /docs lists them")
