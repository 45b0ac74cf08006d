"""Run haizen beside its peers under wrk, on loopback. docs/reference/benchmarks.md explains the method."""

import argparse
import contextlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import batch_job
import earlier_release
import edge
import faces
import forest
import many_models
import on_ray
import overload
import pipelines
import same_archive
import servers
import soak
import tensors
from load import HERE, MODELS, WORK, Workload, run_wrk
from results import ENGINE, FLOAT32, INT8, LITSERVE, MOSEC, MOSEC_ECHO, TORCHSERVE, Results
from servers import Server

from haizen.host import cpu

WITHOUT_PHOTOS = {"pipelines": pipelines, "faces": faces, "forest": forest}
# They have no peer and take long, so they run only when named. Each has flags of its own.
RELIABILITY = {"soak": soak, "overload": overload, "models": many_models}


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, default=HERE.parents[1] / "shared" / "data" / "photos")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=int, default=4, help="length of each turn")
    parser.add_argument(
        "--only",
        choices=(
            "resnet",
            "echo",
            "archive",
            "tensors",
            "batch",
            "edge",
            "ray",
            *WITHOUT_PHOTOS,
            *RELIABILITY,
        ),
    )
    parser.add_argument("--against", metavar="COMMIT", help="race that commit of haizen, and no peer")
    parser.add_argument("--archive", action="append", choices=same_archive.ARCHIVES, help="only this .mar")
    parser.add_argument("--keep-builds", action="store_true", help="do not compile haizen's models anew")
    parser.add_argument(
        "--without", action="append", default=[], choices=(TORCHSERVE, MOSEC, LITSERVE, FLOAT32)
    )
    first = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    first.add_argument("--only")
    named, others = first.parse_known_args()
    if named.only in RELIABILITY:
        sys.exit(RELIABILITY[named.only].main(others))
    options = parser.parse_args()
    if options.only in WITHOUT_PHOTOS:
        print(f"{cpu.name()}\n\n{WITHOUT_PHOTOS[options.only].compare(options.rounds, options.seconds)}")
        return
    photos = sorted(options.photos.resolve().glob("*.jpg"))
    if len(photos) < 300:
        parser.error(f"{options.photos} has {len(photos)} JPEG photos, and 300 are needed; see --photos")
    if not (MODELS / "int8.xml").exists():
        subprocess.run([sys.executable, HERE / "prepare.py", options.photos, MODELS], check=True)
    shutil.rmtree(WORK / "run", ignore_errors=True)
    if not options.keep_builds:
        shutil.rmtree(WORK / "home" / "cache" / "builds", ignore_errors=True)

    cores = cpu.cores()
    if options.against:
        table = earlier_release.compare(options.against, photos, cores, options.rounds, options.seconds)
        print(f"{cpu.name()}\n\n{table}")
        return
    counts = sorted({1, max(1, cores // 2), cores})
    results = Results(cpu.name(), cpu.features(), cores)
    if options.only in (None, "resnet"):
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
        race(
            [each for each in contenders if each.name not in options.without],
            workloads,
            options,
            results,
            photos,
        )
    if options.only in (None, "echo"):
        contenders = [
            servers.haizen(FLOAT32, WORK, str(MODELS / "echo.onnx"), with_keys=True),
            *(servers.torchserve(TORCHSERVE, WORK, "echo", count, cores) for count in counts),
            *(servers.mosec(MOSEC_ECHO, WORK, count, "mosec_echo.py") for count in counts),
        ]
        echo = Workload("echo", 32, [MODELS / "echo.json"], "application/json")
        race([each for each in contenders if each.name not in options.without], [echo], options, results, [])
    if results.rounds:
        (WORK / "results.json").write_text(json.dumps(vars(results), indent=1))
        print(results.render(), flush=True)
    if options.only in (None, "archive"):
        archives = options.archive or list(same_archive.ARCHIVES)
        table = same_archive.compare(photos, archives, counts, cores, options.rounds, options.seconds)
        print(f"\n{cpu.name()}\n\n{table}")
    if options.only in (None, "tensors"):
        print(f"\n{tensors.compare(options.rounds, options.seconds)}")
    if options.only in (None, "batch"):
        print(f"\n{batch_job.compare(photos, options.rounds)}")
    if options.only in (None, "edge"):
        print(f"\n{edge.compare(photos, options.rounds)}")
    if options.only in (None, "ray"):
        print(f"\n{on_ray.compare(photos, options.rounds, options.seconds)}")
    for benchmark in WITHOUT_PHOTOS.values() if options.only is None else ():
        print(f"\n{benchmark.compare(options.rounds, options.seconds)}")


if __name__ == "__main__":
    main()
