"""POST /predict and /predict/NAME. The body passes through unread: the worker's codec decodes it."""

import time

from starlette.types import Receive, Scope, Send

from haizen.api.connection import SCOPE_KEY, Connection
from haizen.api.exchange import BodyReader, refuse_unread, result_of, send_answer, size_and_timeout
from haizen.core.errors import HaizenError
from haizen.core.messages import Request, Result, error_result
from haizen.serving.deployment import Deployment
from haizen.serving.server import Server


class Predict:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._bodies = BodyReader(server.limits)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.monotonic()
        endpoint = None
        try:
            endpoint = self._server.endpoint(scope["path_params"]["name"] if "path_params" in scope else None)
            size, timeout = size_and_timeout(scope["headers"], self._server.limits.timeout)
            self._bodies.check_size(size)
            deployment = endpoint.choose(scope["headers"])
            deployment.check_room(size, timeout)
            body = await self._bodies.read(receive)
        except HaizenError as error:
            if endpoint:
                endpoint.record(error.status, time.monotonic() - started)
            refusal = error_result(error)
        else:
            request = Request(body, scope["headers"], scope["query_string"])
            if deployment.is_retired:
                deployment = endpoint.choose(request.headers)
            result = await _answer(deployment, request, timeout, scope[SCOPE_KEY])
            endpoint.record(await send_answer(scope, send, result), time.monotonic() - started)
            return
        # Outside the handler, whose traceback would keep the part of the body that was read.
        await refuse_unread(scope, receive, send, refusal)


async def _answer(deployment: Deployment, request: Request, timeout: float, connection: Connection) -> Result:
    try:
        return await result_of(deployment.submit(request, timeout), deployment, connection)
    except HaizenError as error:
        # The error's traceback holds this frame, and so the body: a cycle that only a collection would free.
        return error_result(error.with_traceback(None))
