"""ResNet-50, and an echo, under haizen and under TorchServe, Mosec and LitServe."""

import contextlib
import json
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

import servers
from load import MODELS, WORK, Workload, run_wrk
from results import ENGINE, FLOAT32, INT8, LITSERVE, MOSEC, MOSEC_ECHO, TORCHSERVE, Results
from servers import Server

from haizen.host import cpu


def run_bare_engine(workload: Workload, seconds: int) -> dict:
    arguments = [servers.PEERS / "bare_engine.py", MODELS / "int8.xml", str(workload.clients), str(seconds)]
    return json.loads(subprocess.check_output([sys.executable, *arguments]))


def agreement(server: Server, photos: list[Path]) -> tuple[int, int]:
    timm = json.loads((MODELS / "timm.json").read_text())
    answers = {photo.name: json.loads(server.post(photo, "image/jpeg"))[0]["index"] for photo in photos}
    return sum(index == timm[name] for name, index in answers.items()), len(photos)


def race(contenders: list[Server], workloads: list[Workload], options, results: Results, photos: list[Path]):
    """Only one server runs at a time. The others are paused, and short turns give all the same noise."""
    with contextlib.ExitStack() as started:
        for server in contenders:
            print(f"starting {server.name}, {server.workers} worker(s)", file=sys.stderr)
            started.callback(server.stop)
            files, content_type = workloads[0].as_sent_to(server)
            server.start(files[0], content_type)
            memory: list[float] = []
            for workload in workloads:
                run_wrk(server, workload, options.seconds * (3 if len(workloads) == 1 else 1), memory)
            if photos:
                results.memory.setdefault(server.name, {})[server.workers] = max(memory)
            if photos and server.name in (INT8, FLOAT32, MOSEC):
                unseen = [
                    p for p in photos if server.name == FLOAT32 or not (MODELS / "samples" / p.name).exists()
                ]
                results.agreement[server.name] = agreement(server, unseen)
            server.pause()
        for turn in range(options.rounds):
            print(f"round {turn + 1} of {options.rounds}", file=sys.stderr)
            for workload in workloads:
                for server in contenders[:: -1 if turn % 2 else 1]:
                    server.resume()
                    results.add(
                        workload.name, server.name, server.workers, run_wrk(server, workload, options.seconds)
                    )
                    server.pause()
                if workload.name in ("small", "single"):
                    results.add(workload.name, ENGINE, 1, run_bare_engine(workload, options.seconds))


def _tables(
    name: str, contenders: list[Server], workloads: list[Workload], options: Namespace, photos: list[Path]
) -> str:
    results = Results(cpu.name(), cpu.features(), cpu.cores())
    race(
        [each for each in contenders if each.name not in options.without], workloads, options, results, photos
    )
    (WORK / f"results-{name}.json").write_text(json.dumps(vars(results), indent=1))
    return results.render()


def compare(options: Namespace) -> str:
    photos, counts, cores = options.photos, options.workers, cpu.cores()
    # The int8 haizen starts first, so that its memory is measured with no other server sharing libraries.
    contenders = [
        servers.haizen(INT8, WORK, servers.MODEL, "--samples", str(MODELS / "samples"), with_keys=True),
        *(servers.mosec(MOSEC, WORK, count) for count in counts),
        *(servers.torchserve(TORCHSERVE, WORK, "resnet50", count, cores) for count in counts),
        servers.haizen(FLOAT32, WORK, servers.MODEL, with_keys=True),
        *(servers.litserve(LITSERVE, WORK, count) for count in counts),
    ]
    workloads = [Workload("small", 8, photos), Workload("single", 1, photos)]
    workloads += [Workload(name, 8, sorted((MODELS / name).iterdir())) for name in ("enlarged", "large")]
    return _tables("resnet", contenders, workloads, options, photos)


def compare_echo(options: Namespace) -> str:
    contenders = [
        servers.haizen(FLOAT32, WORK, str(MODELS / "echo.onnx"), with_keys=True),
        *(servers.torchserve(TORCHSERVE, WORK, "echo", count, cpu.cores()) for count in options.workers),
        *(servers.mosec(MOSEC_ECHO, WORK, count, "mosec_echo.py") for count in options.workers),
    ]
    echo = Workload("echo", 32, [MODELS / "echo.json"], "application/json")
    return _tables("echo", contenders, [echo], options, [])
