"""Gauges that a scrape reads from the replicas, so that they end with them."""

from collections.abc import Callable, Iterable

from haizen.core.drift import INPUTS, PREDICTIONS
from haizen.serving.deployment import Deployment
from haizen.serving.metrics import Metrics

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


def _highest(rows: _Rows) -> _Rows:
    highest: dict[tuple[str, ...], float] = {}
    for labels, figure in rows:
        highest[labels] = max(figure, highest.get(labels, 0))
    return highest.items()
