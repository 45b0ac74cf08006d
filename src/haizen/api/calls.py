"""Routes as plain functions from a call to a result, with errors in their protocol's own form."""

import time
from collections.abc import Awaitable, Callable, Collection
from typing import Any, TypeVar

import msgspec
from starlette.types import Receive, Scope, Send

from haizen.api.connection import SCOPE_KEY
from haizen.api.exchange import BodyReader, refuse_unread, result_of, send_answer, size_and_timeout
from haizen.api.routing import Route
from haizen.codecs.bounds import check_json
from haizen.core.errors import BadInput, HaizenError, one_line
from haizen.core.messages import Headers, Request, Result
from haizen.serving.deployment import Deployment
from haizen.serving.endpoint import Endpoint
from haizen.serving.keys import Need

T = TypeVar("T")


class HttpCall:
    def __init__(self, scope: Scope, receive: Receive, bodies: BodyReader) -> None:
        self._scope, self._receive, self._bodies = scope, receive, bodies
        self.method: str = "GET" if scope["method"] == "HEAD" else scope["method"]
        self.headers: Headers = scope["headers"]
        self.path: str = scope["path"]
        self.query: bytes = scope["query_string"]
        self.parts: dict[str, str] = scope.get("path_params", {})
        self.endpoint: Endpoint | None = None  # Whose metrics count it.
        self._body: bytes | None = None

    async def ask(
        self,
        endpoint: Endpoint,
        choose: Callable[[Headers], Deployment],
        request: Callable[[bytes, Deployment], Request],
        encodings: Collection[bytes] = (),
    ) -> Result:
        """`choose` is asked again if its version was retired while the body arrived."""
        self.endpoint, deployment = endpoint, choose(self.headers)
        size, timeout = size_and_timeout(self.headers, deployment.limits.timeout, encodings)
        self._bodies.check_size(size)
        deployment.check_room(size, timeout)
        body = await self.body()
        if deployment.is_retired:
            deployment = choose(self.headers)
        job = deployment.submit(request(body, deployment), timeout)
        return await result_of(job, deployment, self._scope[SCOPE_KEY])

    async def json(self, kind: type[T]) -> T:
        """An empty body is an empty object."""
        self._bodies.check_size(size_and_timeout(self.headers, 0)[0])
        check_json(body := await self.body())
        try:
            return msgspec.json.decode(body.removeprefix(b"\xef\xbb\xbf") or b"{}", type=kind)
        except (ValueError, RecursionError) as error:
            raise BadInput(f"the body is not the JSON that this route takes: {one_line(error)}") from None

    async def body(self) -> bytes:
        if self._body is None:
            self._body = await self._bodies.read(self._receive)
        return self._body

    @property
    def is_read(self) -> bool:
        return self._body is not None


Answer = Callable[[HttpCall], Awaitable[Result]]


class Routes:
    def __init__(
        self, bodies: BodyReader, form_of: Callable[[HaizenError], Result], need: Need = "predict"
    ) -> None:
        self._bodies, self._form_of, self._need = bodies, form_of, need

    def __call__(self, method: str, path: str, answer: Answer, need: Need | None = None) -> Route:
        async def handler(scope: Scope, receive: Receive, send: Send) -> Any:
            started, call = time.monotonic(), HttpCall(scope, receive, self._bodies)
            try:
                result = await answer(call)
            except HaizenError as error:
                result = self._form_of(error.with_traceback(None))  # Its traceback would keep the body.
            if call.is_read:
                status = await send_answer(scope, send, result)
            else:
                status = result.status
                await refuse_unread(scope, receive, send, result)
            if call.endpoint:
                call.endpoint.record(status, time.monotonic() - started)

        return Route(method, path, handler, need or self._need, self._form_of)
