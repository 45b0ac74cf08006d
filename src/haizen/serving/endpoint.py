"""An endpoint: the name that clients call."""

from prometheus_client import Counter

from haizen.serving.deployment import Deployment
from haizen.serving.metrics import Metrics


class Endpoint:
    def __init__(self, name: str, deployment: Deployment, metrics: Metrics) -> None:
        self.name = name
        self.deployment = deployment
        self._requests = metrics.requests
        self._seconds = metrics.request_seconds.labels(name)
        self._counters: dict[int, Counter] = {200: metrics.requests.labels(name, 200)}

    def record(self, status: int, seconds: float) -> None:
        counter = self._counters.get(status)
        if counter is None:
            counter = self._counters[status] = self._requests.labels(self.name, status)
        counter.inc()
        self._seconds.observe(seconds)
