"""The measurements as a table, a chart and ratios against the targets."""

import statistics
from dataclasses import dataclass, field

from haizen.host import cpu

INT8, FLOAT32 = "haizen-samples", "haizen-float32"
TORCHSERVE, MOSEC, LITSERVE, ENGINE = "torchserve", "mosec-int8", "litserve-float32", "bare-engine-int8"
MOSEC_ECHO = "mosec-echo"

_COLUMNS = {
    "small": "req/s, 8 clients",
    "single": "p50 ms, 1 client",
    "enlarged": "req/s, 12 MP smooth",
    "large": "req/s, 12 MP mosaic",
    "echo": "req/s, echo",
}
# Workload, haizen's entry, the peer, and the targets with VNNI and without.
_RATIOS = (
    ("small", INT8, TORCHSERVE, 7, 2.75),
    ("small", INT8, MOSEC, 1.1, 1.03),
    ("single", INT8, MOSEC, 0.85, 0.95),
    ("enlarged", INT8, MOSEC, 4, 3),
    ("large", INT8, MOSEC, 4, 3),
    ("small", FLOAT32, TORCHSERVE, 2.5, 1.45),
    ("echo", FLOAT32, TORCHSERVE, 4, 4),
    ("echo", FLOAT32, MOSEC_ECHO, 1, 1),
    ("small", FLOAT32, LITSERVE, None, None),
    ("small", INT8, ENGINE, 0.9, 0.95),
)
MIN_AGREEMENT = {INT8: 0.97, FLOAT32: 0.995}
_MAX_MEGABYTES = 400
TARGET_COLUMNS = ["measure", "result", "range over rounds", "target", "met"]


@dataclass
class Results:
    cpu: str
    features: tuple[str, ...]
    cores: int
    # Workload, then server, then worker count, then one figure for each round.
    rounds: dict[str, dict[str, dict[int, list[float]]]] = field(default_factory=dict)
    memory: dict[str, dict[int, float]] = field(default_factory=dict)
    agreement: dict[str, tuple[int, int]] = field(default_factory=dict)

    def add(self, workload: str, server: str, workers: int, figures: dict) -> None:
        figure = figures["p50_ms" if workload == "single" else "per_second"]
        self.rounds.setdefault(workload, {}).setdefault(server, {}).setdefault(workers, []).append(figure)

    def _best(self, workload: str, server: str) -> list[float]:
        """The rounds of the worker count that suits this workload best."""
        by_workers = self.rounds.get(workload, {}).get(server, {}).values()
        return (min if workload == "single" else max)(by_workers, key=statistics.median, default=[])

    def render(self) -> str:
        return "\n\n".join([self._table(), self._chart(), self._targets()])

    def _servers(self) -> list[str]:
        return list(dict.fromkeys(server for by_server in self.rounds.values() for server in by_server))

    def _table(self) -> str:
        rows = [["server", *_COLUMNS.values(), "peak MB (PSS)", "agrees with timm"]]
        for server in self._servers():
            figures = [self._best(workload, server) for workload in _COLUMNS]
            memory = " / ".join(f"{megabytes:.0f}" for megabytes in self.memory.get(server, {}).values())
            agreement = "{} of {}".format(*self.agreement[server]) if server in self.agreement else "-"
            medians = (f"{statistics.median(each):,.1f}" if each else "-" for each in figures)
            rows.append([server, *medians, memory or "-", agreement])
        return markdown(rows)

    def _chart(self) -> str:
        workload = next(iter(self.rounds))
        rates = {server: statistics.median(self._best(workload, server)) for server in self.rounds[workload]}
        bars = (
            f"{server:<17} {'█' * round(50 * rate / max(rates.values()))} {rate:,.1f}"
            for server, rate in sorted(rates.items(), key=lambda item: -item[1])
        )
        return "\n".join([_COLUMNS[workload], *bars])

    def _targets(self) -> str:
        rows = [TARGET_COLUMNS]
        for workload, ours, peer, *targets in _RATIOS:
            figures = self._best(workload, ours), self._best(workload, peer)
            if all(figures):
                measure = f"{_COLUMNS[workload]}: {ours} / {peer}"
                rows.append(ratio_row(measure, *figures, targets[not has_vnni()], workload == "single"))
        for server, least in MIN_AGREEMENT.items():
            if server in self.agreement:
                rows.append(share_row(f"top-1 agreement: {server}", *self.agreement[server], least))
        for megabytes in self.memory.get(INT8, {}).values():
            met = _yes(megabytes <= _MAX_MEGABYTES)
            rows.append(
                [f"peak memory: {INT8}", f"{megabytes:.0f} MB", "-", f"at most {_MAX_MEGABYTES} MB", met]
            )
        return markdown(rows)


def has_vnni() -> bool:
    return any("vnni" in feature or "amx" in feature for feature in cpu.features())


def machine() -> str:
    return f"{cpu.name()}, {cpu.cores()} cores, {'with' if has_vnni() else 'without'} VNNI"


def ratio_row(
    measure: str, ours: list[float], theirs: list[float], target: float | None, is_ceiling: bool = False
) -> list[str]:
    """A row under TARGET_COLUMNS, from each side's figure for each round."""
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    ratio = statistics.median(ratios)
    row = [measure, f"{ratio:.2f}x", f"{min(ratios):.2f} to {max(ratios):.2f}" if len(ratios) > 1 else "-"]
    if target is None:
        return [*row, "-", "-"]
    return [
        *row,
        f"{'at most ' * is_ceiling}{target}x",
        _yes(ratio <= target if is_ceiling else ratio >= target),
    ]


def share_row(measure: str, count: int, total: int, least: float | None) -> list[str]:
    row = [measure, f"{count / total:.1%} ({count} of {total})", "-"]
    return [*row, "-", "-"] if least is None else [*row, f"{least:.1%}", _yes(count / total >= least)]


def _yes(met: bool) -> str:
    return "yes" if met else "NO"


def markdown(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)
