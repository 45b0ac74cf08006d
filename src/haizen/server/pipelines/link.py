"""The front's socket through which a pipeline's worker reaches its separate steps."""

import asyncio
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from haizen.core.errors import Cancelled, HaizenError
from haizen.core.messages import Request, error_result
from haizen.host.sockets import short_path
from haizen.server.scheduler.channels import Channel
from haizen.server.scheduler.deployment import Deployment
from haizen.server.scheduler.queue import QueuedRequest
from haizen.server.telemetry.request_trace import TRACE_CONTEXT, Hop

_CODEC = "step"


class Child(NamedTuple):
    deployment: Deployment
    attempts: int


async def open_link(path: Path, children: Mapping[str, Child]) -> asyncio.Server:
    with short_path(str(path)) as address:
        return await asyncio.get_running_loop().create_unix_server(
            lambda: _Line(children), address, backlog=1024
        )


class _Line(Channel):
    """One connection from a pipeline's worker, which carries one call at a time.

    A call is (step, [body, ...], trace ticket), and its reply is [(status, body), ...].
    """

    def __init__(self, children: Mapping[str, Child]) -> None:
        super().__init__(self._take)
        self._children = children
        self._queued_requests: dict[QueuedRequest, Deployment] = {}

    def _take(self, message: Any) -> None:
        child, bodies = self._children[message[0]], message[1]
        TRACE_CONTEXT.set(Hop.with_ticket(message[2]))  # The tasks that start below inherit this context.
        self._answering = asyncio.gather(*(self._answer(child, body) for body in bodies))
        self._answering.add_done_callback(lambda done: None if done.exception() else self.send(done.result()))

    async def _answer(self, child: Child, body: bytes) -> tuple[int, bytes]:
        deployment = child.deployment
        for _ in range(child.attempts):
            queued = None
            try:
                if self.transport.is_closing():
                    raise Cancelled("the client left")
                queued = deployment.submit(Request(body, [], codec=_CODEC), deployment.limits.timeout)
                self._queued_requests[queued] = deployment
                result = await queued.result
            except HaizenError as error:
                result = error_result(error.with_traceback(None))
            finally:
                if queued:
                    del self._queued_requests[queued]
            if result.status < 500:
                break
        return result.status, result.body

    def connection_lost(self, exc: Exception | None) -> None:
        for queued, deployment in list(self._queued_requests.items()):
            deployment.abandon(queued, Cancelled("the client left"))
