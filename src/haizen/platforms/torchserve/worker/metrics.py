"""`context.metrics`: a handler's readings, held until its batch is done."""

import enum
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from haizen.platforms.torchserve.messages import MetricSpec
from haizen.runtime.worker import control

_MAX_HELD = 1000
_UNITS = {
    "ms": "Milliseconds", "s": "Seconds", "percent": "Percent", "count": "Count", "B": "Bytes",
    "kB": "Kilobytes", "MB": "Megabytes", "GB": "Gigabytes",
}  # fmt: skip


class MetricTypes(enum.Enum):
    COUNTER = "counter"
    GAUGE = "gauge"
    HISTOGRAM = "histogram"


@dataclass
class Dimension:
    name: str
    value: Any

    def __str__(self) -> str:
        return f"{self.name}:{self.value}"

    def to_dict(self) -> dict[str, Any]:
        return {"Name": self.name, "Value": self.value}


@dataclass
class Metric:
    metric_name: str
    unit: str
    dimension_names: Sequence[str]
    metric_type: MetricTypes
    cache: "MetricsCache"

    def add_or_update(self, value: Any, dimension_values: Sequence[Any] = (), request_id: str = "") -> None:
        """Records a value. A bad one is logged and dropped, since a metric must not fail a prediction."""
        try:
            if len(dimension_values) != len(self.dimension_names):
                raise ValueError(
                    f"it has the dimensions {list(self.dimension_names)}; got {dimension_values}"
                )
            number = float(value)
            if number < 0 and self.metric_type is MetricTypes.COUNTER:
                raise ValueError("a counter cannot go down")
        except (TypeError, ValueError) as error:
            print(f"the metric {self.metric_name} is not updated: {error}", file=sys.stderr)
            return
        names, labels = tuple(map(str, self.dimension_names)), tuple(map(str, dimension_values))
        unit = _UNITS.get(self.unit, str(self.unit))
        self.cache.hold(
            (str(self.metric_name), self.metric_type.value, unit, names, labels, number, str(request_id))
        )

    update = add_or_update


Dimensions = Iterable[Dimension] | None


class MetricsCache:
    def __init__(self, model_name: str, specs: Iterable[MetricSpec] | None) -> None:
        self.model_name = model_name
        self.request_ids: dict[int, str] = {}
        self._is_read = specs is not None
        self._held: list[tuple[Any, ...]] = []  # Readings, as plain tuples.
        self._metrics: dict[tuple[str, MetricTypes], Metric] = {}
        for spec in specs or ():
            self.add_metric_to_cache(spec.name, spec.unit, spec.dimensions, MetricTypes(spec.type))

    def hold(self, reading: tuple[Any, ...]) -> None:
        self._held.append(reading)
        if len(self._held) >= _MAX_HELD:
            self.flush()

    def discard(self) -> None:
        """Drops the readings of a batch that will run again, so that they do not count twice."""
        self._held = []

    def flush(self) -> None:
        held, self._held = self._held, []
        if held and self._is_read:
            control.report(held)

    def add_metric_to_cache(
        self,
        metric_name: str,
        unit: str,
        dimension_names: Sequence[str] = (),
        metric_type: MetricTypes = MetricTypes.COUNTER,
    ) -> Metric:
        metric = Metric(metric_name, unit, list(dimension_names or ()), MetricTypes(metric_type), self)
        self._metrics[metric_name, metric.metric_type] = metric
        return metric

    def get_metric(self, metric_name: str, metric_type: MetricTypes = MetricTypes.COUNTER) -> Metric:
        if (metric_name, metric_type) not in self._metrics:
            raise KeyError(
                f"there is no {metric_type.value} named {metric_name}; "
                "list it in metrics_config, or call add_metric_to_cache"
            )
        return self._metrics[metric_name, metric_type]

    def add_metric(
        self,
        name: str,
        value: Any,
        unit: str,
        idx: int | None = None,
        dimensions: Dimensions = None,
        metric_type: MetricTypes = MetricTypes.COUNTER,
    ) -> None:
        given = {each.name: each.value for each in dimensions or ()}
        given.setdefault("ModelName", self.model_name)
        given.setdefault("Level", "Model")
        ids = self.request_ids.values() if idx is None else [self.request_ids.get(idx, "")]
        self._add(name, value, unit, given, MetricTypes(metric_type), ",".join(ids))

    def _add(
        self, name: str, value: Any, unit: str, labels: dict[str, Any], kind: MetricTypes, ids: str
    ) -> None:
        metric = Metric(name, unit, list(labels), kind, self)
        self._metrics.setdefault((name, kind), metric)
        metric.add_or_update(value, list(labels.values()), ids)

    def add_counter(
        self, name: str, value: Any, idx: int | None = None, dimensions: Dimensions = None
    ) -> None:
        self.add_metric(name, value, "count", idx, dimensions)

    def add_percent(
        self,
        name: str,
        value: Any,
        idx: int | None = None,
        dimensions: Dimensions = None,
        metric_type: MetricTypes = MetricTypes.GAUGE,
    ) -> None:
        self.add_metric(name, value, "percent", idx, dimensions, metric_type)

    def add_time(
        self,
        name: str,
        value: Any,
        idx: int | None = None,
        unit: str = "ms",
        dimensions: Dimensions = None,
        metric_type: MetricTypes = MetricTypes.GAUGE,
    ) -> None:
        self.add_metric(name, value, unit, idx, dimensions, metric_type)

    def add_size(
        self,
        name: str,
        value: Any,
        idx: int | None = None,
        unit: str = "MB",
        dimensions: Dimensions = None,
        metric_type: MetricTypes = MetricTypes.GAUGE,
    ) -> None:
        self.add_metric(name, value, unit, idx, dimensions, metric_type)

    def add_error(self, name: str, value: Any, dimensions: Dimensions = None) -> None:
        labels = {each.name: each.value for each in dimensions or ()} | {"Level": "Error"}
        self._add(name, value, "", labels, MetricTypes.COUNTER, "")
