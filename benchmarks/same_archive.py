"""The same .mar under TorchServe at its best, and under haizen from an empty cache, as it learns."""

import dataclasses
import statistics
import subprocess
import sys
import time
from argparse import Namespace
from dataclasses import dataclass, field

import servers
from load import HERE, MODELS, WORK, Workload, answers_of, run_wrk, steady_clients, steady_rate, turns
from PIL import Image
from results import TARGET_COLUMNS, TORCHSERVE, has_vnni, markdown, ratio_row

from haizen.host import cpu

ARCHIVES = ("resnet50", "custom", "text")
DEFAULT, OPTIMIZE = "haizen", "haizen --optimize"
WINDOW_SECONDS, _CLIENTS, _WARM_UP_SECONDS = 20, 8, 8
_WINDOWS_A_MINUTE = 3
_COLUMNS = (
    "server", "last build", "req/s, last minute", "p50 ms, 1 client", "same top class", "s to first answer",
    "MB (PSS) at the end", "MB at most",
)  # fmt: skip


@dataclass
class Run:
    """One start of a server. Each list has a figure for each window."""

    start_seconds: float
    rates: list[float] = field(default_factory=list)
    builds: list[str] = field(default_factory=list)
    megabytes: list[float] = field(default_factory=list)
    latency: float = 0
    classes: list[str] = field(default_factory=list)

    @property
    def last_minute(self) -> float:
        return statistics.mean(self.rates[-_WINDOWS_A_MINUTE:])


def prepare(options: Namespace) -> None:
    if set(options.archive or ARCHIVES) != {"resnet50"} and not (MODELS / "text.mar").exists():
        subprocess.run([sys.executable, HERE / "prepare_archives.py", MODELS], stdout=sys.stderr, check=True)


def _build(server: servers.Server) -> str:
    build = "PyTorch"
    for line in server.log if server.ready_url else ():
        if "now runs on" in line or "fell back" in line:
            build = line.partition("now runs on ")[2].partition(",")[0] or "fell back"
    return build


def _run(server: servers.Server, load: Workload, unseen: Workload, windows: int, warm_up: int = 0) -> Run:
    """Only one server exists at a time, so none shares its libraries' pages. The load never pauses."""
    print(f"starting {server.name}, for {windows} window(s)", file=sys.stderr)
    launched = time.monotonic()
    try:
        server.launch()
        server.wait_until(lambda: server.answers(load.files[0], load.content_type))
        run = Run(time.monotonic() - launched)
        if warm_up:
            steady_rate(server, load, warm_up)
        with steady_clients(server, load) as clients:
            started = time.monotonic()
            for window in range(windows):
                start, end = (started + each * WINDOW_SECONDS for each in (window, window + 1))
                clients.run_until(end)
                answered = sum(start < each <= end for times in clients.times for each in times)
                run.rates.append(answered / WINDOW_SECONDS)
                run.builds.append(_build(server))
                run.megabytes.append(server.megabytes())
                print(
                    f"  {run.rates[-1]:.1f} req/s, {run.megabytes[-1]:,.0f} MB, {run.builds[-1]}",
                    file=sys.stderr,
                )
        run.classes = [max(scores, key=scores.get) for scores in answers_of(server, unseen)]
        run.latency = run_wrk(server, dataclasses.replace(unseen, clients=1), 2)["p50_ms"]
        return run
    finally:
        server.stop()


def _race(archive: str, inputs: Workload, options: Namespace) -> dict[str, list[Run]]:
    """TorchServe runs between the two curves, so that it is close in time to both."""
    unseen = dataclasses.replace(inputs, files=inputs.files[::3])
    load = dataclasses.replace(inputs, files=[each for each in inputs.files if each not in unseen.files])
    peers = {f"{TORCHSERVE}, {count} worker{'s' * (count > 1)}": count for count in options.workers}
    runs: dict[str, list[Run]] = {name: [] for name in (OPTIMIZE, *peers, DEFAULT)}
    for name in turns(runs, options.starts, archive):
        if name in peers:
            server = servers.torchserve(f"{archive}-{TORCHSERVE}", WORK, archive, peers[name], cpu.cores())
            runs[name].append(_run(server, load, unseen, 1, _WARM_UP_SECONDS))
            continue
        flags, windows = (
            (["--optimize"], options.windows) if name == OPTIMIZE else ([], options.plain_windows)
        )
        source, route = str(MODELS / f"{archive}.mar"), f"/predictions/{archive}"
        server = servers.haizen(f"{archive}-haizen{''.join(flags)}", WORK, source, *flags, route=route)
        runs[name].append(_run(servers.with_empty_cache(server, WORK), load, unseen, windows))
    return runs


def _summary(runs: dict[str, list[Run]], peer: list[Run]) -> str:
    rows = [list(_COLUMNS)]
    for name, own in runs.items():
        figures = (
            (r.last_minute, r.latency, r.start_seconds, r.megabytes[-1], max(r.megabytes)) for r in own
        )
        rate, latency, start, last, most = map(statistics.median, zip(*figures, strict=True))
        same = min(sum(a == b for a, b in zip(each.classes, peer[0].classes, strict=True)) for each in own)
        builds = ", ".join(dict.fromkeys(each.builds[-1] for each in own))
        agreement = f"{same} of {len(peer[0].classes)}"
        rows.append(
            [
                name,
                builds,
                f"{rate:.1f}",
                f"{latency:.1f}",
                agreement,
                f"{start:.1f}",
                f"{last:,.0f}",
                f"{most:,.0f}",
            ]
        )
    return markdown(rows)


def _curves(runs: dict[str, list[Run]], peer: list[Run]) -> str:
    rows = [["s after the first answer"]]
    for name in (DEFAULT, OPTIMIZE):
        rows[0] += [f"{name}, req/s", "ratio", "build"]
    for window in range(max(len(runs[name][0].rates) for name in (DEFAULT, OPTIMIZE))):
        rows.append([f"{window * WINDOW_SECONDS} to {(window + 1) * WINDOW_SECONDS}"])
        for own in (runs[DEFAULT], runs[OPTIMIZE]):
            if window >= len(own[0].rates):
                rows[-1] += ["-"] * 3
                continue
            rates = [each.rates[window] for each in own]
            ratio = ratio_row("", rates, [each.last_minute for each in peer], None)[1]
            builds = ", ".join(dict.fromkeys(each.builds[window] for each in own))
            rows[-1] += [f"{statistics.median(rates):.1f}", ratio, builds]
    return markdown(rows)


def _targets(runs: dict[str, list[Run]], peer: list[Run], is_stock: bool) -> str:
    rows, rates, memory = [TARGET_COLUMNS], [r.last_minute for r in peer], [r.megabytes[-1] for r in peer]
    for name, settled in ((DEFAULT, 2.3 if has_vnni() else None), (OPTIMIZE, 6 if has_vnni() else 2.4)):
        own, windows = runs[name], len(runs[name][0].rates)
        span = f"{max(0, windows - _WINDOWS_A_MINUTE) * WINDOW_SECONDS} to {windows * WINDOW_SECONDS} s"
        for measure, ours, theirs, target, is_ceiling in (
            (f"slowest of {windows} windows", [min(each.rates) for each in own], rates, 0.9, False),
            (f"req/s, {span}", [each.last_minute for each in own], rates, settled, False),
            ("memory at the end", [each.megabytes[-1] for each in own], memory, 1.25, True),
        ):
            measure = f"{measure}: {name} / {TORCHSERVE}"
            rows.append(ratio_row(measure, ours, theirs, target if is_stock else None, is_ceiling))
    return markdown(rows)


def compare(options: Namespace) -> str:
    parts = []
    for archive in options.archive or ARCHIVES:
        if archive == "text":
            inputs = Workload("texts", _CLIENTS, sorted((MODELS / "texts").iterdir()), "text/plain")
        else:  # TorchServe fails on photos that are not RGB.
            inputs = Workload("small", _CLIENTS, [p for p in options.photos if Image.open(p).mode == "RGB"])
        runs = _race(archive, inputs, options)
        peers = (own for name, own in runs.items() if name.startswith(TORCHSERVE))
        peer = max(peers, key=lambda own: statistics.median(each.last_minute for each in own))
        parts += [f"{archive}.mar", _summary(runs, peer), _curves(runs, peer)]
        parts.append(_targets(runs, peer, archive == "resnet50"))
    return "\n\n".join(parts)
