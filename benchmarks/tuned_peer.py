"""The hand-tuned peer's files, and the search for its best settings. Both are kept for each kind of CPU."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import servers
from load import HERE, WORK, Workload, steady_rate, turns
from results import machine

from haizen.host import cpu
from haizen.host.files import cache_key

FOLDER = WORK / "tuned" / cache_key(machine(), cpu.features())
_SEARCH_ROUNDS, _SEARCH_SECONDS = 2, 1.5


def prepare(
    name: str, task: str, model: str, samples: list, unseen: dict[str, list[list]]
) -> dict[str, list]:
    """Makes the graphs, in int8 too if there are samples, and returns the library's answers to `unseen`."""
    folder, inputs = FOLDER / name, json.dumps({"samples": samples, "unseen": unseen})
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "reference.json").exists() or (folder / "inputs.json").read_text() != inputs:
        (folder / "reference.json").unlink(missing_ok=True)
        (folder / "inputs.json").write_text(inputs)
        command = [sys.executable, HERE / "prepare_transformers.py", task, model, folder]
        subprocess.run(command, stdout=sys.stderr, check=True)
    return json.loads((folder / "reference.json").read_text())


def describe(settings: dict) -> str:
    graph = Path(settings["graph"])
    engine = "ONNX Runtime" if graph.suffix == ".onnx" else "OpenVINO"
    runs = f", {'unpadded ' * ('unpadded' in graph.name)}runs of {settings['tokens']} tokens"
    flash = " with flash attention" * ("unpadded" in graph.name)
    return f"{engine}{flash}, batches of {settings['batch']}{runs if settings['tokens'] else ''}"


def _fastest_alone(candidates: list[dict], bodies: list[Path]) -> dict:
    command = [sys.executable, servers.PEERS / "time_tuned.py", json.dumps(candidates), *bodies]
    rates = json.loads(subprocess.check_output(command, env=os.environ | {"OPENBLAS_NUM_THREADS": "1"}))
    return _fastest(candidates, rates, "on one core")


def _fastest_served(candidates: list[dict], workload: Workload) -> dict:
    peers = [servers.tuned_peer(f"search-{n}", WORK, cpu.cores(), each) for n, each in enumerate(candidates)]
    rates: dict[str, list[float]] = {peer.name: [] for peer in peers}
    with contextlib.ExitStack() as started:
        for peer in peers:
            started.callback(peer.stop)
            peer.start(workload.files[0], workload.content_type)
        for peer in turns(peers, _SEARCH_ROUNDS, "the peer's batch size"):
            rates[peer.name].append(steady_rate(peer, workload, _SEARCH_SECONDS))
    return _fastest(candidates, [statistics.median(each) for each in rates.values()], "served")


def _fastest(candidates: list[dict], rates: list[float], where: str) -> dict:
    for settings, rate in zip(candidates, rates, strict=True):
        print(f"  {rate:8.2f} requests a second {where}: {describe(settings)}", file=sys.stderr)
    return candidates[rates.index(max(rates))]


def _kept(file: Path, search: Callable[[], dict]) -> dict:
    if not file.exists():
        print(f"searching for {file.parent.name}/{file.name}", file=sys.stderr)
        best = search()
        file.write_text(json.dumps(best | {"graph": Path(best["graph"]).name}))
    settings = json.loads(file.read_text())
    return settings | {"graph": str(file.with_name(settings["graph"]))}


def best_settings(
    name: str, precision: str, workload: Workload, budgets: tuple[int, ...], timed: int
) -> dict:
    """`budgets` are the tokens in a run to try, or none for photos. `timed` requests time each candidate.

    The engine and the budget are timed in CPU time on one core, which is steadier than a short race. The
    batch size also decides how the workers share the clients, so for text it is then raced over HTTP.
    """
    folder, stem = FOLDER / name, f"{workload.name}-{precision}"
    share = max(1, workload.clients // cpu.cores())
    batches = sorted({max(1, share * quarters // 4) for quarters in (2, 3, 4)})
    candidates = [
        {"graph": str(folder / f"{precision}{variant}"), "batch": batch, "tokens": tokens}
        for variant in (".onnx", "-unpadded.onnx", ".xml")
        for tokens in (budgets[-1:] if "unpadded" in variant else budgets) or (0,)
        for batch in (batches[-1:] if budgets else batches)
    ]
    best = _kept(folder / f"{stem}-alone.json", lambda: _fastest_alone(candidates, workload.files[:timed]))
    if not budgets or len(batches) == 1:
        return best
    served = [best | {"batch": batch} for batch in batches]
    return _kept(folder / f"{stem}-served.json", lambda: _fastest_served(served, workload))
