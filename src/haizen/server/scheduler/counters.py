"""Turn the running totals that replicas report into a deployment's metrics."""

from collections.abc import Mapping

from prometheus_client import Counter

from haizen.core.rerun_count import RERUNS
from haizen.core.stages import STAGES
from haizen.server.scheduler.replica import Replica
from haizen.server.telemetry.metrics import Metrics


class Counters:
    """A new replica's totals start from zero, so each counter adds only a total's growth since last seen."""

    def __init__(self, name: str, metrics: Metrics) -> None:
        self._stages = {stage: metrics.stage_seconds.labels(name, stage) for stage in STAGES}
        self._of_builds = {
            "compared": metrics.comparisons.labels(name),
            "disagreed": metrics.disagreements.labels(name),
            "fallbacks": metrics.fallbacks.labels(name),
        }
        self._reruns = metrics.reruns.labels(name)
        self._seen: dict[Replica, dict[tuple[str, str], float]] = {}
        self.queue_seconds = 0.0  # The time that requests have waited since the last `count_stages`.

    def count_stages(self, replica: Replica, totals: Mapping[str, float]) -> None:
        self._stages["queue"].inc(self.queue_seconds)
        self.queue_seconds = 0.0
        for stage in totals.keys() & self._stages.keys():
            self._raise(self._stages[stage], replica, ("", stage), totals[stage])
        if RERUNS in totals:
            self._raise(self._reruns, replica, ("", RERUNS), totals[RERUNS])

    def count_reports(self, replica: Replica) -> None:
        for report in replica.description.reports:
            for field, counter in self._of_builds.items():
                self._raise(counter, replica, (report.subject, field), getattr(report, field))

    def forget(self, replica: Replica) -> None:
        self._seen.pop(replica, None)

    def _raise(self, counter: Counter, replica: Replica, key: tuple[str, str], total: float) -> None:
        seen = self._seen.setdefault(replica, {})
        counter.inc(max(total - seen.get(key, 0), 0))
        seen[key] = total
