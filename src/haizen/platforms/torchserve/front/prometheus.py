"""Prometheus's text format with TorchServe's names. The usual client would add `_total` to them."""

import bisect
import itertools
import math
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from haizen.platforms.torchserve.messages import MetricSpec

_NAME = re.compile(r"[a-zA-Z_:][a-zA-Z0-9_:]*")
_LABEL = re.compile(r"(?!__)[a-zA-Z_][a-zA-Z0-9_]*")
_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1.0, 2.5, 5.0, 7.5, 10.0, math.inf)
_MAX_SERIES = 10_000
_ESCAPES = str.maketrans({"\\": r"\\", "\n": r"\n", '"': r"\""})


@dataclass
class Family:
    spec: MetricSpec
    # Maps label values to the metric's value, or to a histogram's sum followed by each bucket's count.
    series: dict[tuple[str, ...], list[float]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        names = self.spec.dimensions
        if not _NAME.fullmatch(self.spec.name) or not all(map(_LABEL.fullmatch, names)):
            raise ValueError("Prometheus takes only letters, digits and _ in names")
        if len(set(names)) < len(names) or (self.spec.type == "histogram" and "le" in names):
            raise ValueError("it has a dimension twice")

    def update(self, labels: tuple[str, ...], value: float) -> None:
        kind = self.spec.type
        if (numbers := self.series.get(labels)) is None:
            if len(labels) != len(self.spec.dimensions):
                raise ValueError(f"it has the dimensions {', '.join(self.spec.dimensions)}")
            if len(self.series) == _MAX_SERIES:
                raise ValueError(f"it already has {_MAX_SERIES:,} series")
            numbers = self.series[labels] = [0.0] * (1 + len(_BUCKETS) * (kind == "histogram"))
        numbers[0] = value if kind == "gauge" else numbers[0] + value
        if kind == "histogram":
            numbers[1 + bisect.bisect_left(_BUCKETS, value)] += 1

    def lines(self) -> Iterator[str]:
        name, kind = self.spec.name, self.spec.type
        unit = self.spec.unit.translate(_ESCAPES).replace(r"\"", '"')
        yield f"# HELP {name} Torchserve prometheus {kind} metric with unit: {unit}"
        yield f"# TYPE {name} {kind}"
        for values, (total, *counts) in self.series.items():
            pairs = zip(self.spec.dimensions, values, strict=True)
            labels = "".join(f'{label}="{value.translate(_ESCAPES)}",' for label, value in pairs)
            if kind != "histogram":
                yield f"{name}{{{labels}}} {_number(total)}"
                continue
            for bound, count in zip(_BUCKETS, itertools.accumulate(counts), strict=True):
                yield f'{name}_bucket{{{labels}le="{_number(bound)}",}} {count}'
            yield f"{name}_count{{{labels}}} {sum(counts)}"
            yield f"{name}_sum{{{labels}}} {_number(total)}"


def _number(value: float) -> str:
    return {"inf": "+Inf", "-inf": "-Inf", "nan": "NaN"}.get(str(value), str(float(value)))


def render(families: Collection[Family], names: Collection[str]) -> bytes:
    """Renders the families in `names`, or all of them if it is empty."""
    chosen = (family for family in families if not names or family.spec.name in names)
    return "".join(f"{line}\n" for family in chosen for line in family.lines()).encode(errors="replace")
