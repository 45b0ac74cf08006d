"""Prometheus metrics. docs/operate/observability.md lists them."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.metrics import MetricWrapperBase
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)
_BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64)

CONTENT_TYPE = b"text/plain; version=0.0.4; charset=utf-8"

Rows = Callable[[], Iterable[tuple[tuple[str, ...], float]]]  # Each row is the labels' values and a number.
_Family = CounterMetricFamily | GaugeMetricFamily


class _Read(Collector):
    """Reads figures at each scrape. Keeping them as plain numbers costs a request less than a metric."""

    def __init__(self, kind: type[_Family], name: str, meaning: str, labels: list[str], read: Rows) -> None:
        self._kind, self._name, self._meaning, self._labels, self._read = kind, name, meaning, labels, read

    def collect(self) -> Iterator[_Family]:
        family = self._kind(self._name, self._meaning, labels=self._labels)
        for values, count in dict(self._read()).items():
            family.add_metric(values, count)
        if family.samples:
            yield family


class Buckets:
    """One endpoint's histogram. It replaces prometheus_client's, which takes two locks for each value."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds, self.counts, self.total = bounds, [0] * (len(bounds) + 1), 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect.bisect_left(self._bounds, value)] += 1
        self.total += value


class _Histogram(Collector):
    def __init__(self, name: str, meaning: str, bounds: Sequence[float]) -> None:
        self._name, self._meaning = name, meaning
        self._labels = [floatToGoString(bound) for bound in (*bounds, "inf")]  # type: ignore[no-untyped-call]
        self.of: defaultdict[str, Buckets] = defaultdict(lambda: Buckets(bounds))

    def collect(self) -> Iterator[HistogramMetricFamily]:
        family = HistogramMetricFamily(self._name, self._meaning, labels=["endpoint"])
        for endpoint, buckets in self.of.items():
            counts = zip(self._labels, itertools.accumulate(buckets.counts), strict=True)
            family.add_metric([endpoint], list(counts), buckets.total)
        yield family


class Metrics:
    def __init__(self) -> None:
        prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        by_endpoint = ["endpoint"]

        def histogram(name: str, meaning: str, buckets: tuple[float, ...]) -> _Histogram:
            registry.register(made := _Histogram(name, meaning, buckets))
            return made

        def gauge(name: str, meaning: str, *labels: str) -> prometheus.Gauge:
            return prometheus.Gauge(name, meaning, [*by_endpoint, *labels], registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> prometheus.Counter:
            return prometheus.Counter(name, meaning, [*by_endpoint, *labels], registry=registry)

        self.requests = counter("haizen_requests", "Requests answered", "status")
        self.restarts = counter("haizen_worker_restarts", "Workers that died or hung")
        self.request_seconds = histogram("haizen_request_seconds", "Time to answer a request", _SECONDS)
        self.queue_seconds = histogram(
            "haizen_queue_seconds", "Wait of each batch's oldest request", _SECONDS
        )
        self.batch_size = histogram("haizen_batch_size", "Requests in each batch", _BATCH_SIZES)
        self.queue_requests = gauge("haizen_queue_requests", "Requests waiting")
        self.queue_bytes = gauge("haizen_queue_bytes", "Bytes of the requests waiting")
        self.workers = gauge("haizen_workers", "Workers that can answer")
        self.stage_seconds = counter("haizen_stage_seconds", "Time that requests spent in a stage", "stage")
        self.comparisons = counter("haizen_build_comparisons", "Live answers compared with the reference's")
        self.disagreements = counter("haizen_build_disagreements", "Compared answers that differed")
        self.fallbacks = counter("haizen_build_fallbacks", "Builds that were given up for disagreeing")
        self.reruns = counter("haizen_build_reruns", "Close calls that a guard ran again in float32")
        self.step_runs = counter("haizen_step_runs", "Times that a pipeline's step ran", "step")
        self.step_seconds = counter("haizen_step_seconds", "Time in a step, waiting for it included", "step")
        self.step_errors = counter("haizen_step_errors", "Runs of a step that failed", "step")

    def count_steps(self, endpoint: str, counts: Mapping[str, Sequence[float]]) -> None:
        for step, amounts in counts.items():
            for metric, amount in zip(
                (self.step_runs, self.step_seconds, self.step_errors), amounts, strict=True
            ):
                metric.labels(endpoint, step).inc(amount)

    def count_by_version(self, name: str, meaning: str, read: Rows, *labels: str) -> None:
        every = ["endpoint", "version", *labels]
        self._registry.register(_Read(CounterMetricFamily, name, meaning, every, read))

    def count_by_endpoint(self, name: str, meaning: str, read: Rows) -> None:
        self._registry.register(_Read(CounterMetricFamily, name, meaning, ["endpoint"], read))

    def watch_by_endpoint(self, name: str, meaning: str, read: Rows, *labels: str) -> None:
        self._registry.register(_Read(GaugeMetricFamily, name, meaning, ["endpoint", *labels], read))

    def watch(self, name: str, meaning: str, read: Callable[[], float]) -> None:
        prometheus.Gauge(name, meaning, registry=self._registry).set_function(read)

    def forget(self, endpoint: str) -> None:
        for metric in vars(self).values():
            if isinstance(metric, MetricWrapperBase):
                metric.remove_by_labels({"endpoint": endpoint})
            elif isinstance(metric, _Histogram):
                metric.of.pop(endpoint, None)

    def render(self) -> bytes:
        return prometheus.generate_latest(self._registry)
