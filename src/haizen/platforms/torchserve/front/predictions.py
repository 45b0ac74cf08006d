"""Have a model answer, whether the request came over HTTP or gRPC."""

import time
from collections.abc import Awaitable, Callable

from haizen.core.errors import HaizenError, NotReady, Overloaded, WorkerLost
from haizen.core.messages import Request, Result
from haizen.platforms.torchserve.errors import Refusal
from haizen.platforms.torchserve.front.metrics import Metrics
from haizen.server.scheduler.deployment import Deployment
from haizen.server.scheduler.queue import QueuedRequest
from haizen.server.scheduler.server import Server

# A Wait awaits a queued request's result, and cancels the request if its client leaves.
Wait = Callable[[QueuedRequest, Deployment], Awaitable[Result]]


class Predictions:
    def __init__(self, server: Server, metrics: Metrics | None) -> None:
        self.server, self._metrics = server, metrics

    async def answer(self, deployment: Deployment, version: str, request: Request, wait: Wait) -> Result:
        """Runs a request and records its metrics. `version` is the one that the client named, if any."""
        name = deployment.name
        if self._metrics:
            self._metrics.on_request(name, version)
        try:
            queued = deployment.submit(request, deployment.limits.timeout)
            result = await wait(queued, deployment)
        except HaizenError as error:
            raise in_its_own_words(error, name, version) from None
        if self._metrics:
            self._metrics.on_answer(name, version, queued.waited, time.monotonic() - queued.queued_at)
        return result


def in_its_own_words(error: HaizenError, name: str, version: str) -> HaizenError:
    if isinstance(error, NotReady | Overloaded):
        which = f'"{name}" Version {version}"' if version else f'"{name}"'
        return Refusal(
            503,
            "ServiceUnavailable",
            f"Model {which} has no worker to serve inference request. Please use scale workers API to add "
            "workers. If this is a sequence inference, please check if it is closed, or expired; or exceeds "
            "maxSequenceJobQueueSize",
        )
    if isinstance(error, WorkerLost):
        # A SIGKILL that we did not send is most likely from the kernel's OOM killer.
        return Refusal(507 if str(error).endswith("SIGKILL") else 500, "InternalServer", "Worker died.")
    return error
