"""POST /predict and /predict/NAME. The body passes through unread: the worker's codec decodes it."""

import math
import time

from haizen.core.errors import HaizenError
from haizen.core.messages import Request, error_result
from haizen.server.scheduler.server import Server
from haizen.server.transport.bodies import BodyReader, result_of, send_answer, size_and_timeout
from haizen.server.transport.http.exchange import Exchange


class Predict:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._bodies = BodyReader(server.limits)

    async def __call__(self, exchange: Exchange) -> None:
        started, headers = time.monotonic(), exchange.headers
        endpoint = None
        try:
            endpoint = self._server.endpoint(exchange.parts.get("name"))
            size, patience = size_and_timeout(headers, math.inf)
            self._bodies.check_size(size)
            deployment = endpoint.choose(headers)
            if not exchange.is_whole:
                deployment.check_room(size, min(patience, deployment.limits.timeout))
            request = Request(await self._bodies.read(exchange), headers, exchange.query)
            if deployment.is_retired:
                deployment = endpoint.choose(headers)
            queued = deployment.submit(request, min(patience, deployment.limits.timeout))
            result = await result_of(queued, deployment, exchange)
        except HaizenError as error:
            # The traceback would hold this frame, and so the body, in a cycle until the next collection.
            result = error_result(error.with_traceback(None))
        status = await send_answer(exchange, result)
        if endpoint:
            endpoint.record(status, time.monotonic() - started)
