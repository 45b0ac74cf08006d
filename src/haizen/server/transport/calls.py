"""Routes as plain functions from a call to a result, with errors in their protocol's own form."""

import math
import time
from collections.abc import Awaitable, Callable, Collection
from typing import TypeVar
from urllib.parse import parse_qsl

import msgspec

from haizen.core.errors import BadInput, HaizenError, one_line
from haizen.core.messages import Headers, Request, Result
from haizen.serialization.bounds import check_json
from haizen.serialization.text import encoding_of
from haizen.server.scheduler.deployment import Deployment
from haizen.server.scheduler.endpoint import Endpoint
from haizen.server.state.keys import Need
from haizen.server.transport.bodies import BodyReader, result_of, send_answer, size_and_timeout
from haizen.server.transport.http.exchange import Exchange
from haizen.server.transport.routing import Route

T = TypeVar("T")


class HttpCall:
    def __init__(self, exchange: Exchange, bodies: BodyReader) -> None:
        self._exchange, self._bodies = exchange, bodies
        self.method = "GET" if exchange.method == "HEAD" else exchange.method
        self.headers, self.path, self.query, self.parts = (
            exchange.headers,
            exchange.path,
            exchange.query,
            exchange.parts,
        )
        self.endpoint: Endpoint | None = None  # The endpoint whose metrics count this call.

    @property
    def parameters(self) -> dict[str, str]:
        return dict(parse_qsl(self.query.decode(errors="replace")))

    async def ask(
        self,
        endpoint: Endpoint,
        choose: Callable[[Headers], Deployment],
        request: Callable[[bytes, Deployment], Request],
        encodings: Collection[bytes] = (),
    ) -> Result:
        """Reads the body, and returns the answer of the deployment that `choose` picks.

        `choose` is called again if that deployment was retired while the body arrived.
        """
        self.endpoint, deployment = endpoint, choose(self.headers)
        size, patience = size_and_timeout(self.headers, math.inf, encodings)
        self._bodies.check_size(size)
        if not self._exchange.is_whole:
            deployment.check_room(size, min(patience, deployment.limits.timeout))
        body = await self.body()
        if deployment.is_retired:
            deployment = choose(self.headers)
        queued = deployment.submit(request(body, deployment), min(patience, deployment.limits.timeout))
        return await result_of(queued, deployment, self._exchange)

    async def json(self, kind: type[T]) -> T:
        """Decodes the body as `kind`. An empty body counts as an empty object."""
        check_json(body := await self.checked_body())
        try:
            return msgspec.json.decode(body.decode(encoding_of(body)) or "{}", type=kind)
        except (ValueError, RecursionError) as error:
            raise BadInput(f"the body is not the JSON that this route takes: {one_line(error)}") from None

    async def checked_body(self) -> bytes:
        """Returns the body, but first refuses one whose headers show that it is too large, or is encoded."""
        self._bodies.check_size(size_and_timeout(self.headers, 0)[0])
        return await self.body()

    async def body(self) -> bytes:
        return await self._bodies.read(self._exchange)


Answer = Callable[[HttpCall], Awaitable[Result]]


class Routes:
    def __init__(
        self, bodies: BodyReader, form_of: Callable[[HaizenError], Result], need: Need = "predict"
    ) -> None:
        self._bodies, self._form_of, self._need = bodies, form_of, need

    def __call__(self, method: str, path: str, answer: Answer, need: Need | None = None) -> Route:
        async def handler(exchange: Exchange) -> None:
            started, call = time.monotonic(), HttpCall(exchange, self._bodies)
            try:
                result = await answer(call)
            except HaizenError as error:
                # The traceback would keep the body in memory.
                result = self._form_of(error.with_traceback(None))
            status = await send_answer(exchange, result)
            if call.endpoint:
                call.endpoint.record(status, time.monotonic() - started)

        return Route(method, path, handler, need or self._need, self._form_of)
