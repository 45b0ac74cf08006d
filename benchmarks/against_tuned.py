"""Transformers under haizen against the hand-tuned peer, and MiniLM against Infinity too."""

import contextlib
import dataclasses
import functools
import shutil
import statistics
import subprocess
import sys
from argparse import Namespace
from dataclasses import dataclass, field

import huggingface_hub
import servers
import tuned_peer
from load import HERE, WORK, answers_of, steady_rate, turns
from results import FLOAT32, INT8, MIN_AGREEMENT, TARGET_COLUMNS, markdown, ratio_row, share_row
from transformer_cases import CASES, SOURCES, Case

from haizen.host import cpu

OURS = {"float32": FLOAT32, "int8": INT8}
TUNED = {"float32": "tuned-float32", "int8": "tuned-int8"}
INFINITY = {"infinity-default": (), "infinity-optimum": ("--engine", "optimum", "--pooling-method", "mean")}
_INFINITY_MODEL, _INFINITY_TARGET = WORK / "infinity-model", 2.2


@dataclass
class Entry:
    """One server under one workload."""

    name: str
    server: servers.Server
    case: Case
    build: str = ""
    rates: list[float] = field(default_factory=list)
    agrees: list[bool] = field(default_factory=list)


@functools.cache
def _prepare_infinity() -> None:
    """Its folder has the peer's plain export for the optimum engine, which fuses that by itself."""
    subprocess.run([HERE / "install", "infinity", "--requirement", "requirements-infinity.txt"], check=True)
    if (_INFINITY_MODEL / "model.onnx").exists():
        return
    wanted = ["*.json", "vocab.txt", "model.safetensors"]
    snapshot = huggingface_hub.snapshot_download(SOURCES["minilm"], allow_patterns=wanted)
    shutil.copytree(snapshot, _INFINITY_MODEL, dirs_exist_ok=True)
    shutil.copyfile(tuned_peer.FOLDER / "minilm" / "export.onnx", _INFINITY_MODEL / "model.onnx")


def prepare(model: str, options: Namespace) -> list[Entry]:
    """Returns the entries, none of which has started."""
    servers.download(f"hf:{SOURCES[model]}")
    cases = [each for each in CASES[model](options) if each.workload.name not in options.without]
    if not cases:
        return []
    route, entries = "/v1/embeddings" if model == "minilm" else "/predict", []
    for precision in cases[0].targets:
        if (name := OURS[precision]) not in options.without:
            flags = ("--samples", str(cases[0].samples)) * (precision == "int8")
            server = servers.haizen(
                f"{model}-{name}", WORK, f"model=hf:{SOURCES[model]}", *flags, route=route
            )
            entries += [Entry(name, server, case) for case in cases]
        for case in cases if (name := TUNED[precision]) not in options.without else ():
            settings = tuned_peer.best_settings(model, precision, case.workload, case.budgets, case.timed)
            server = servers.tuned_peer(f"{model}-{name}-{case.workload.name}", WORK, cpu.cores(), settings)
            entries.append(Entry(name, server, case, tuned_peer.describe(settings)))
    for name, flags in INFINITY.items() if model == "minilm" else ():
        if name not in options.without:
            _prepare_infinity()
            server = servers.infinity(name, WORK, _INFINITY_MODEL, *flags)
            entries += [Entry(name, server, case, "ONNX Runtime" if flags else "PyTorch") for case in cases]
    return entries


def _check(entry: Entry, most: int | None) -> None:
    """Compares the entry's answers with the library's, under load. That is also its warm-up."""
    case, is_reduced = entry.case, entry.name in (INT8, TUNED["int8"])
    count = most and max(case.unseen.clients, most // case.each_request)
    replies = answers_of(entry.server, dataclasses.replace(case.unseen, files=case.unseen.files[:count]))
    for reply, reference in zip(replies, case.reference[:count], strict=True):
        entry.agrees += case.judge(reply, reference, is_reduced)


def _race(model: str, entries: list[Entry], options: Namespace) -> None:
    with contextlib.ExitStack() as started:
        for server in {entry.server.name: entry.server for entry in entries}.values():
            print(f"starting {server.name}", file=sys.stderr)
            own = [entry for entry in entries if entry.server is server]
            started.callback(server.stop)
            server.start(own[0].case.workload.files[0], own[0].case.workload.content_type)
            for entry in own:
                _check(entry, options.answers)
                entry.build = entry.build or servers.build_of(server)
            server.pause()
        for entry in turns(sorted(entries, key=lambda each: each.case.workload.name), options.rounds, model):
            entry.server.resume()
            rate = steady_rate(entry.server, entry.case.workload, options.seconds)
            entry.rates.append(rate * entry.case.each_request)
            entry.server.pause()


def _targets(case: Case, entries: dict[str, Entry]) -> list[list[str]]:
    pairs = [(OURS[precision], TUNED[precision], target) for precision, target in case.targets.items()]
    for name, flags in INFINITY.items():
        pairs.append(
            (FLOAT32, name, _INFINITY_TARGET if case.workload.name == "queries" and not flags else None)
        )
    rows = [
        ratio_row(f"{case.workload.name}: {ours} / {peer}", entries[ours].rates, entries[peer].rates, target)
        for ours, peer, target in pairs
        if ours in entries and peer in entries
    ]
    # A float32 peer is held to haizen's bar, because a race against wrong answers shows nothing.
    least = MIN_AGREEMENT | {TUNED["float32"]: MIN_AGREEMENT[FLOAT32]}
    return rows + [
        share_row(f"{case.workload.name}, agreement: {name}", sum(each.agrees), len(each.agrees), least[name])
        for name, each in entries.items()
        if name in least
    ]


def compare(model: str, options: Namespace) -> str:
    entries = prepare(model, options)
    _race(model, entries, options)
    table, targets = (
        [["workload", "server", "build", "per second", "agrees with the library"]],
        [TARGET_COLUMNS],
    )
    for name in dict.fromkeys(entry.case.workload.name for entry in entries):
        own = [entry for entry in entries if entry.case.workload.name == name]
        for each in own:
            agreement = f"{sum(each.agrees)} of {len(each.agrees)}"
            table.append([name, each.name, each.build, f"{statistics.median(each.rates):,.1f}", agreement])
        targets += _targets(own[0].case, {entry.name: entry for entry in own})
    return f"{SOURCES[model]}\n\n{markdown(table)}\n\n{markdown(targets)}"
