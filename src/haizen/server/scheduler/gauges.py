"""Metrics that each scrape reads from the deployments and replicas, so that no series outlives them."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping

from haizen.core.drift import INPUTS, PREDICTIONS
from haizen.server.scheduler.deployment import Deployment
from haizen.server.scheduler.endpoint import Endpoint
from haizen.server.scheduler.eviction_group import MemoryReservation
from haizen.server.scheduler.memory_budget import MemoryBudget
from haizen.server.telemetry.metrics import Metrics

_Rows = Iterable[tuple[tuple[str, ...], float]]


def watch_the_replicas(metrics: Metrics, deployments: Callable[[], list[Deployment]]) -> None:
    def builds() -> _Rows:
        return [((each.name, build), 1) for each in deployments() for build in each.builds()]

    def features() -> _Rows:
        replicas = [(each.name, replica) for each in deployments() for replica in each.pool.ready]
        return _highest(
            ((name, *key), figure) for name, each in replicas for key, figure in each.drift.items()
        )

    def overall(side: str) -> _Rows:
        return _highest((labels[:1], figure) for labels, figure in features() if labels[1] == side)

    watch = metrics.watch_by_endpoint
    watch("haizen_build_info", "The engine and precision in use", builds, "build")
    watch("haizen_input_drift", "How far inputs are from the samples, 0 to 1", lambda: overall(INPUTS))
    watch("haizen_prediction_drift", "The same for predictions", lambda: overall(PREDICTIONS))
    watch("haizen_feature_drift", "The same for each feature of those", features, "of", "feature")


def watch_the_versions(metrics: Metrics, endpoints: Mapping[str, Endpoint]) -> None:
    def each(count: str) -> list[tuple[tuple[str, ...], int]]:
        every = [one for endpoint in endpoints.values() for one in endpoint.deployments]
        return [((one.name, one.version), getattr(one, count)) for one in every]

    def copies() -> list[tuple[tuple[str, ...], int]]:
        return [
            ((name, endpoint.mirror.candidate.version, verdict), count)
            for name, endpoint in endpoints.items()
            if endpoint.mirror
            for verdict, count in endpoint.mirror.counts.items()
        ]

    count = metrics.count_by_version
    count("haizen_version_requests", "Requests taken", lambda: each("requests"))
    count("haizen_version_errors", "Requests that ended with a 5xx", lambda: each("errors"))
    count("haizen_shadow_requests", "Copies for a shadow", copies, "verdict")


def watch_the_memory(metrics: Metrics, budget: MemoryBudget) -> None:
    def by_name(read: Callable[[MemoryReservation], int]) -> _Rows:
        totals: Counter[tuple[str, ...]] = Counter()
        for reservation in (
            reservation
            for eviction_group in budget.eviction_groups
            for reservation in eviction_group.reservations
        ):
            totals[reservation.load.name,] += read(reservation)
        return totals.items()

    metrics.watch("haizen_memory_budget_bytes", "The budget for all workers", lambda: budget.size)
    watch = metrics.watch_by_endpoint
    watch("haizen_memory_bytes", "What its workers hold", lambda: by_name(lambda each: each.used))
    watch(
        "haizen_memory_needed_bytes",
        "What it needs in order to load",
        lambda: by_name(lambda each: each.size * each.count),
    )
    metrics.count_by_endpoint(
        "haizen_evictions",
        "Times that it was unloaded for room",
        lambda: by_name(lambda each: each.evictions),
    )


def _highest(rows: _Rows) -> _Rows:
    highest: dict[tuple[str, ...], float] = {}
    for labels, figure in rows:
        highest[labels] = max(figure, highest.get(labels, 0))
    return highest.items()
