"""POST /predict and /predict/NAME. The body passes through unread: the worker's codec decodes it."""

import math
import time

from haizen.core.errors import HaizenError
from haizen.core.messages import Request, error_result
from haizen.server.scheduler.server import Server
from haizen.server.transport.bodies import BodyReader, result_of, send_answer, size_and_timeout
from haizen.server.transport.http.exchange import Turn


class Predict:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._bodies = BodyReader(server.limits)

    async def __call__(self, turn: Turn) -> None:
        started, headers = time.monotonic(), turn.headers
        endpoint = None
        try:
            endpoint = self._server.endpoint(turn.parts.get("name"))
            size, patience = size_and_timeout(headers, math.inf)
            self._bodies.check_size(size)
            deployment = endpoint.choose(headers)
            if not turn.is_whole:
                deployment.check_room(size, min(patience, deployment.limits.timeout))
            request = Request(await self._bodies.read(turn), headers, turn.query)
            if deployment.is_retired:
                deployment = endpoint.choose(headers)
            job = deployment.submit(request, min(patience, deployment.limits.timeout))
            result = await result_of(job, deployment, turn)
        except HaizenError as error:
            # The error's traceback holds this frame, and so the body: a cycle that only a collection frees.
            result = error_result(error.with_traceback(None))
        status = await send_answer(turn, result)
        if endpoint:
            endpoint.record(status, time.monotonic() - started)
