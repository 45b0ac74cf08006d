"""Race this checkout against an earlier commit, to show what a change did to the headline figures."""

import contextlib
import dataclasses
import shutil
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import servers
from load import HERE, MODELS, WORK, Workload, run_wrk
from PIL import Image
from results import markdown, ratio_row
from servers import Server

_EARLIER = WORK / "earlier"
_LEARNING_SECONDS = 1200
_COLUMNS = ["measure", "earlier", "now", "now / earlier", "range over rounds"]


def _install(commit: str) -> None:
    """Only haizen itself, so that both run on the same engines."""
    shutil.rmtree(_EARLIER, ignore_errors=True)
    _EARLIER.mkdir(parents=True)
    source = _EARLIER / "source.tar.gz"
    subprocess.run(["git", "archive", "--prefix=haizen/", "-o", source, commit], cwd=HERE.parent, check=True)
    install = ["install", "--quiet", "--no-deps", "--target", _EARLIER / "packages", source]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)


def _pair(make: Callable[[str], Server]) -> tuple[Server, Server]:
    """Each has a home of its own, so each compiles the model for itself."""
    earlier, now = make("earlier"), make("now")
    earlier.environment["PYTHONPATH"] = str(_EARLIER / "packages")
    for server in (earlier, now):
        server.environment["HAIZEN_HOME"] = str(server.folder / "home")
    return earlier, now


def _row(measure: str, earlier: list[float], now: list[float]) -> list[str]:
    figures = [f"{statistics.median(each):,.1f}" for each in (earlier, now)]
    return [measure, *figures, *ratio_row(measure, now, earlier, None)[1:3]]


def _learn(server: Server, lessons: Workload) -> None:
    """Fills an archive's cache, since this race compares the speeds that the two commits settle at."""

    def has_learnt() -> bool:
        log = (server.folder / "logs" / "ts_log.log").read_text()
        return "the fast decoder is" in log and ("now runs on" in log or "is left on PyTorch:" in log)

    deadline = time.monotonic() + _LEARNING_SECONDS
    try:
        server.start(lessons.files[0], lessons.content_type)
        while not has_learnt():
            if time.monotonic() > deadline:
                raise RuntimeError(f"{server.name} did not finish learning; see {server.folder}")
            for file in lessons.files:
                server.post(file, lessons.content_type)
    finally:
        server.stop()


def _race(
    title: str, pair: tuple[Server, Server], workloads: list[Workload], rounds: int, seconds: int
) -> list[list[str]]:
    figures: dict[tuple[str, str], list[float]] = defaultdict(list)
    with contextlib.ExitStack() as started:
        for server in pair:
            print(f"starting {server.name}", file=sys.stderr)
            started.callback(server.stop)
            server.start(workloads[0].files[0], workloads[0].content_type)
            run_wrk(server, workloads[0], 2 * seconds)
            server.pause()
        # Both are running by now, so they share the libraries' pages alike.
        memory = _row(f"{title}: MB (PSS)", *([server.megabytes()] for server in pair))
        for turn in range(rounds):
            for workload in workloads:
                for server in pair[:: -1 if turn % 2 else 1]:
                    server.resume()
                    found = run_wrk(server, workload, seconds)
                    figure = found["p50_ms" if workload.clients == 1 else "per_second"]
                    figures[workload.name, server.name].append(figure)
                    server.pause()
    rows = [_row(f"{title}: {w.name}", *(figures[w.name, server.name] for server in pair)) for w in workloads]
    return [*rows, memory]


def compare(commit: str, photos: list[Path], cores: int, rounds: int, seconds: int) -> str:
    _install(commit)
    photos = [each for each in photos if Image.open(each).mode == "RGB"]
    small = Workload("req/s, 8 clients", 8, photos)
    rows = [_COLUMNS]

    pair = _pair(lambda side: servers.haizen(f"echo-{side}", WORK, str(MODELS / "echo.onnx")))
    echo = Workload("req/s, 32 clients", 32, [MODELS / "echo.json"], "application/json")
    rows += _race("echo", pair, [echo], rounds, seconds)

    int8 = servers.MODEL, "--samples", str(MODELS / "samples")
    pair = _pair(lambda side: servers.haizen(f"int8-{side}", WORK, *int8))
    single = dataclasses.replace(small, name="p50 ms, 1 client", clients=1)
    large = Workload("req/s, 12 MP mosaic", 8, sorted((MODELS / "large").iterdir()))
    rows += _race("ResNet-50, int8", pair, [small, single, large], rounds, seconds)

    pair = _pair(lambda side: servers.torchserve(f"archive-{side}", WORK, "resnet50", cores, cores, True))
    for server in pair:
        _learn(server, small)
    rows += _race("its archive, float32", pair, [small], rounds, seconds)
    return markdown(rows)
