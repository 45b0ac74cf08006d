"""The RFB-640 face detector on a photo of 51 faces, against its engine and decoder with no server."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import zipfile
from collections.abc import Callable
from pathlib import Path

import servers
from load import HERE, WORK, Workload, run_wrk, turns
from results import TARGET_COLUMNS, markdown, ratio_row

FACES = HERE.parents[1] / "shared" / "data" / "faces"
CROWD = Workload("crowd.jpg", 8, [FACES / "crowd.jpg"])
ENDPOINT, TARGET = "the face endpoint", 0.8

Rate = Callable[[int], float]  # Takes seconds.


def compile_bundle() -> Path:
    WORK.mkdir(exist_ok=True)
    bundle, settings = WORK / "faces.haizen", HERE.parent / "examples" / "faces.yaml"
    command = [servers.BIN / "haizen", "compile", FACES / "version-RFB-640.onnx", "--detection", settings]
    environment = os.environ | {"HAIZEN_HOME": str(WORK / "home")}
    subprocess.run([*command, "-o", bundle], env=environment, stdout=sys.stderr, check=True)
    return bundle


def start_haizen(started: contextlib.ExitStack, bundle: Path) -> Rate:
    server, photo = servers.haizen("haizen-faces", WORK, str(bundle)), CROWD.files[0]
    started.callback(server.stop)
    server.start(photo, CROWD.content_type)
    if (count := len(json.loads(server.post(photo, CROWD.content_type)))) != 51:
        raise RuntimeError(f"the endpoint finds {count} faces, not 51")
    return lambda seconds: run_wrk(server, CROWD, seconds)["per_second"]


def start_bare(started: contextlib.ExitStack, engine: str, graph: Path) -> Rate:
    command = [sys.executable, servers.PEERS / "bare_faces.py", engine, graph, CROWD.files[0]]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    started.enter_context(process)

    def rate(seconds: int) -> float:
        print(seconds, file=process.stdin, flush=True)
        return float(process.stdout.readline())

    return rate


def compare(rounds: int, seconds: int) -> str:
    bundle = compile_bundle()
    # The engines get the server's own graph, which has its weights folded and takes uint8 pixels.
    with zipfile.ZipFile(bundle) as archive:
        archive.extractall(WORK / "faces")
    with contextlib.ExitStack() as started:
        contenders = {ENDPOINT: start_haizen(started, bundle)}
        for engine in ("openvino", "onnxruntime"):
            contenders[f"{engine} and decoding"] = start_bare(started, engine, WORK / "faces" / "task.onnx")
        for warm_up in contenders.values():
            warm_up(2)
        rates: dict[str, list[float]] = {name: [] for name in contenders}
        for name in turns(contenders, rounds, "faces"):
            rates[name].append(contenders[name](seconds))
    table = [
        ["entry", "per second"],
        *([name, f"{statistics.median(each):.1f}"] for name, each in rates.items()),
    ]
    peer = max(rates.keys() - {ENDPOINT}, key=lambda name: statistics.median(rates[name]))
    rows = [TARGET_COLUMNS, ratio_row(f"{ENDPOINT} / {peer}", rates[ENDPOINT], rates[peer], TARGET)]
    return f"{markdown(table)}\n\n{markdown(rows)}"
