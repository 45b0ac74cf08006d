"""The same .mar files under TorchServe, and under `haizen torchserve` once it has learnt from them."""

import contextlib
import dataclasses
import json
import shutil
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

import servers
from load import HERE, MODELS, WORK, Workload, run_wrk
from PIL import Image
from results import TORCHSERVE, markdown

ARCHIVES = ("resnet50", "custom", "text")
DEFAULT, OPTIMIZE = "haizen", "haizen --optimize"
_LEARNING_SECONDS = 1200
_COLUMNS = (
    "archive", "server", "workers", "build", "req/s", "ratio", "range over rounds", "p50 ms, 1 client",
    "same top class", "s to learn", "s to start", "MB (PSS)",
)  # fmt: skip


@dataclass
class Entry:
    name: str
    server: servers.Server
    rates: list[float] = field(default_factory=list)
    latencies: list[float] = field(default_factory=list)
    classes: list[str] = field(default_factory=list)
    build: str = "PyTorch"
    learning_seconds: float = 0
    start_seconds: float = 0
    megabytes: float = 0

    @property
    def log(self) -> list[str]:
        return (self.server.folder / "logs" / "ts_log.log").read_text().splitlines()

    def has_learnt(self, archive: str) -> bool:
        awaited = [("now runs on", "is left on PyTorch:")]
        awaited += [("not tuned on", "stays in float32")] * (self.name == OPTIMIZE)
        awaited += [("the fast decoder is",)] * (archive == "resnet50")
        return all(any(each in line for line in self.log for each in either) for either in awaited)


def _entries(archive: str, counts: list[int], cores: int) -> list[Entry]:
    """haizen gets TorchServe's default count of workers, and TorchServe its best."""
    entries = []
    for name, flags in ((DEFAULT, []), (OPTIMIZE, ["--optimize"])):
        server = servers.torchserve(f"{archive}-haizen{''.join(flags)}", WORK, archive, cores, cores, True)
        server.command += flags
        server.environment["HAIZEN_HOME"] = str(server.folder / "home")
        entries.append(Entry(name, server))
    peers = (servers.torchserve(f"{archive}-{TORCHSERVE}", WORK, archive, count, cores) for count in counts)
    return entries + [Entry(TORCHSERVE, server) for server in peers]


def learn(entry: Entry, archive: str, lessons: Workload) -> None:
    """From an empty cache, under one client that never rests."""
    server, started = entry.server, time.monotonic()
    server.start(lessons.files[0], lessons.content_type)
    while not entry.has_learnt(archive):
        if time.monotonic() - started > _LEARNING_SECONDS:
            raise RuntimeError(f"{server.name} did not finish learning; see {server.folder}")
        for file in lessons.files:
            server.post(file, lessons.content_type)
    entry.learning_seconds = time.monotonic() - started
    server.stop()
    shutil.move(server.folder / "logs", server.folder / "logs-of-learning")


def _warm_up(entry: Entry, unseen: Workload, seconds: int) -> None:
    server, started, memory = entry.server, time.monotonic(), []
    server.start(unseen.files[0], unseen.content_type)
    entry.start_seconds = time.monotonic() - started
    run_wrk(server, unseen, 4 * seconds, memory)  # For the JVM, TorchScript, and each shape's check.
    entry.megabytes = max(memory)
    answers = (json.loads(server.post(file, unseen.content_type)) for file in unseen.files)
    entry.classes = [max(scores, key=scores.get) for scores in answers]
    server.pause()


def _race(archive: str, inputs: Workload, entries: list[Entry], rounds: int, seconds: int) -> None:
    lessons, unseen = (dataclasses.replace(inputs, files=inputs.files[half::2]) for half in (0, 1))
    with contextlib.ExitStack() as started:
        for entry in entries:
            print(f"starting {entry.server.name}, {entry.server.workers} worker(s)", file=sys.stderr)
            started.callback(entry.server.stop)
            if entry.name != TORCHSERVE:
                learn(entry, archive, lessons)
            _warm_up(entry, unseen, seconds)
        for turn in range(rounds):
            for entry in entries[:: -1 if turn % 2 else 1]:
                entry.server.resume()
                entry.rates.append(run_wrk(entry.server, unseen, seconds)["per_second"])
                single = dataclasses.replace(unseen, clients=1)
                entry.latencies.append(run_wrk(entry.server, single, max(1, seconds // 2))["p50_ms"])
                entry.server.pause()
    for entry in entries[:2]:
        for line in entry.log:
            if "now runs on" in line or "fell back" in line:
                entry.build = line.partition("now runs on ")[2].partition(",")[0] or "fell back"


def _rows(archive: str, entries: list[Entry]) -> list[list[str]]:
    peer = max(entries[2:], key=lambda entry: statistics.median(entry.rates))
    rows = []
    for entry in entries:
        ratios = [ours / theirs for ours, theirs in zip(entry.rates, peer.rates, strict=True)]
        same = sum(ours == theirs for ours, theirs in zip(entry.classes, peer.classes, strict=True))
        rows.append(
            [
                *(archive, entry.name, str(entry.server.workers), entry.build),
                f"{statistics.median(entry.rates):.1f}",
                f"{statistics.median(ratios):.2f}x",
                f"{min(ratios):.2f} to {max(ratios):.2f}",
                f"{statistics.median(entry.latencies):.1f}",
                f"{same} of {len(peer.classes)}",
                f"{entry.learning_seconds:.0f}" if entry.learning_seconds else "",
                f"{entry.start_seconds:.1f}",
                f"{entry.megabytes:,.0f}",
            ]
        )
    return rows


def compare(
    photos: list[Path], archives: list[str], counts: list[int], cores: int, rounds: int, seconds: int
) -> str:
    if not (MODELS / "text.mar").exists():
        subprocess.run([sys.executable, HERE / "prepare_archives.py", MODELS], check=True)
    texts = Workload("texts", 8, sorted((MODELS / "texts").iterdir()), "text/plain")
    photos = [each for each in photos if Image.open(each).mode == "RGB"]  # TorchServe fails on the others.
    rows = [list(_COLUMNS)]
    for archive in archives:
        entries = _entries(archive, counts, cores)
        _race(archive, texts if archive == "text" else Workload("small", 8, photos), entries, rounds, seconds)
        rows += _rows(archive, entries)
    return markdown(rows)
