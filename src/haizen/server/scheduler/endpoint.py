"""An endpoint: the name that clients call."""

from prometheus_client import Counter

from haizen.core.messages import Headers
from haizen.server.scheduler.canary import Judge, Mirror
from haizen.server.scheduler.deployment import Deployment
from haizen.server.scheduler.split import Split
from haizen.server.telemetry.metrics import Metrics
from haizen.server.telemetry.request_trace import current_request_trace


class Endpoint:
    def __init__(self, name: str, deployment: Deployment, metrics: Metrics) -> None:
        self.name = name
        self.deployments = [deployment]  # There is one deployment for each version.
        self.deployment = deployment  # The version with the most traffic, which describes the endpoint.
        self.split: Split | None = None
        self.mirror: Mirror | None = None
        self.judge: Judge | None = None
        self.labels: dict[str, str] = {}  # Other names for versions, such as "stable".
        self.ended: dict[str, str] = {}  # Versions that are gone, each with its error if it had one.
        self.loading: set[int] = set()  # The numbered versions of a folder that are still loading.
        self.is_awaited = True  # If true, the server is not ready until this endpoint has loaded once.
        self._requests = metrics.requests
        self._seconds = metrics.request_seconds.of[name]
        self._counters: dict[int, Counter] = {200: metrics.requests.labels(name, 200)}
        every = self.deployments
        metrics.queue_requests.labels(name).set_function(lambda: sum(len(each.queue) for each in every))
        metrics.queue_bytes.labels(name).set_function(lambda: sum(each.queue.bytes for each in every))
        metrics.workers.labels(name).set_function(lambda: sum(len(each.pool.ready) for each in every))

    @property
    def holds_up_readiness(self) -> bool:
        return not self.deployment.can_answer and (self.is_awaited or self.deployment.state != "preparing")

    def choose(self, headers: Headers) -> Deployment:
        """Picks a version for a request that names none.

        Call it once per request, or the shares will be off.
        """
        return self.split.choose(headers) if self.split else self.deployment

    def version(self, version: str) -> Deployment | None:
        return next((each for each in self.deployments if each.version == version), None)

    def numbered(self, number: int) -> Deployment | None:
        """Finds a version for a protocol whose versions are whole numbers."""
        return next((each for each in (self.deployment, *self.deployments) if each.number == number), None)

    def record(self, status: int, seconds: float) -> None:
        counter = self._counters.get(status)
        if counter is None:
            counter = self._counters[status] = self._requests.labels(self.name, status)
        counter.inc()
        self._seconds.observe(seconds)
        # A failed request may have reached no queue or failed mid-stream, so its trace may lack these facts.
        if status != 200 and (request_trace := current_request_trace()):
            request_trace.endpoint = self.name
            request_trace.status = None if request_trace.protocol == "grpc" else status
