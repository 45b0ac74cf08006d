"""Serving through Ray against serving alone, and what a lost node costs. Neither has a route out."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import servers
from load import HERE, MODELS, WORK, Workload, run_wrk, turns
from results import markdown, ratio_row

TARGET = 0.75
_TESTS = HERE.parent / "tests/helpers"


def in_a_namespace(*arguments: object) -> str:
    """Ray's head asks a cloud's metadata address where it runs."""
    command = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh", sys.executable, __file__]
    environment = os.environ | {"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin", "HF_HUB_OFFLINE": "1"}
    return subprocess.run(
        [*command, *map(str, arguments)], env=environment, stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def compare(photos: list[Path], rounds: int, seconds: int) -> str:
    bundle = MODELS / "resnet50.haizen"
    if not bundle.exists():
        compiling = [servers.BIN / "haizen", "compile", servers.MODEL, "--samples", MODELS / "samples"]
        subprocess.run(
            [*compiling, "-o", bundle], env=os.environ | {"HAIZEN_HOME": str(WORK / "home")}, check=True
        )
    return in_a_namespace("rates", rounds, seconds, *photos) + "\n" + in_a_namespace("faults")


def _rates(rounds: int, seconds: int, photos: list[Path]) -> str:
    rows = [["model", "alone, req/s", "on Ray, req/s", "ratio", "range over rounds", "target", "met"]]
    for name, source, workload in (
        ("ResNet-50, int8", MODELS / "resnet50.haizen", Workload("small", 8, photos)),
        ("echo", MODELS / "echo.onnx", Workload("echo", 32, [MODELS / "echo.json"], "application/json")),
    ):
        pair = [
            servers.haizen("alone", WORK, str(source)),
            servers.haizen("ray", WORK, str(source), "--ray", "local"),
        ]
        rates: list[list[float]] = [[], []]
        with contextlib.ExitStack() as started:
            for server in pair:
                started.callback(server.stop)
                server.environment["TMPDIR"] = "/tmp"  # Short, for the sake of Ray's unix sockets.
                server.start(workload.files[0], workload.content_type)
                run_wrk(server, workload, 3)
                server.pause()
            for server, own in turns(zip(pair, rates, strict=True), rounds, name):
                server.resume()
                run_wrk(server, workload, 1)
                own.append(run_wrk(server, workload, seconds)["per_second"])
                server.pause()
        medians = [f"{statistics.median(each):,.1f}" for each in rates]
        rows.append([name, *medians, *ratio_row(name, rates[1], rates[0], TARGET)[1:]])
    return markdown(rows)


def _faults() -> str:
    sys.path.insert(0, str(_TESTS))
    from checked_load import MODEL, checked_load, nodes_among
    from managed import managed, model
    from ray_nodes import ADDRESS, Cluster
    from support import wait_until

    rows = [
        ["fault", "requests", "wrong or failed", "median ms", "slowest, s", "s until a new worker answers"]
    ]
    with tempfile.TemporaryDirectory() as work, Cluster(hidden=work, settings={}) as cluster:
        nodes = {str(number): cluster.add() for number in (1, 2, 3, 4)}
        source = model(Path(work, "twice"), MODEL)
        with managed(Path(work, "home"), source, "--ray", ADDRESS, "--min-workers", 2) as server:
            for fault in ("kill", "cut_off"):
                with checked_load(f"{server.url}/predict") as exchanges:
                    wait_until(lambda: len(nodes_among(exchanges[-40:])) == 2 and len(exchanges) > 200, 120)
                    before = nodes_among(exchanges[-40:])
                    getattr(nodes.pop(min(before)), fault)()
                    struck = time.monotonic()
                    # Ray may choose the node that still answers, so the count of workers tells, not the name.
                    wait_until(
                        lambda: sum(len(each.workers()) for each in nodes.values()) == 2, 240, lasts=True
                    )
                    wait_until(lambda: server.metric("haizen_workers") == 2)
                    replaced = time.monotonic() - struck
                seconds = [each.seconds for each in exchanges]
                rows.append(
                    [
                        {"kill": "a node is killed", "cut_off": "a node is cut off"}[fault],
                        *(f"{len(exchanges):,}", str(sum(not each.is_right for each in exchanges))),
                        *(
                            f"{1000 * statistics.median(seconds):.0f}",
                            f"{max(seconds):.1f}",
                            f"{replaced:.0f}",
                        ),
                    ]
                )
    return markdown(rows)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["rates", rounds, seconds, *photos]:
            print(_rates(int(rounds), int(seconds), list(map(Path, photos))))
        case ["faults"]:
            print(_faults())
