"""Fused pipelines against the same steps in one function, and a Konduit script with and without a set-up."""

import base64
import contextlib
import json
import shutil
import statistics
import sys
from pathlib import Path

import faces
import servers
from load import HERE, WORK, Workload, run_wrk
from results import markdown

FOLDER, STEPS = WORK / "pipelines", servers.PEERS / "three_steps.py"
CLASSIFIER, TARGET = "hf:timm/resnet18.a1_in1k", 1.10
MARK_BEFORE = "image = base64_to_ndarray"


def written(name: str, value: object) -> Path:
    (FOLDER / name).write_text(json.dumps(value))
    return FOLDER / name


def chain(*functions: str) -> dict:
    return {"steps": {f"step{n}": {"source": f"{STEPS}:{name}"} for n, name in enumerate(functions)}}


def latencies(sources: list[str], workload: Workload, rounds: int, seconds: int, **variables: str) -> list:
    """For each round, each source's median milliseconds with one client. Their answers must match."""
    with contextlib.ExitStack() as started:
        contenders, answers = [], []
        for number, source in enumerate(sources):
            contenders.append(server := servers.haizen(f"pipelines-{number}", WORK, source))
            server.environment |= variables
            server.folder = FOLDER
            started.callback(server.stop)
            server.start(workload.files[0], workload.content_type)
            answers.append(
                json.loads(server.post(workload.files[0], workload.content_type), parse_float=rounded)
            )
            run_wrk(server, workload, 1)
            server.pause()
        if answers[0] != answers[1]:
            raise RuntimeError(f"{workload.name}: the answers differ: {answers}")
        found = []
        for turn in range(rounds):
            print(f"{workload.name}, round {turn + 1} of {rounds}", file=sys.stderr)
            times = {}
            for server in contenders[:: -1 if turn % 2 else 1]:
                server.resume()
                times[server.name] = run_wrk(server, workload, seconds)["p50_ms"]
                server.pause()
            found.append([times[server.name] for server in contenders])
    return found


def rounded(number: str) -> float:
    return round(float(number), 2)


def row(name: str, times: list, target: float | None = None) -> list[str]:
    ratios = [first / second for first, second in times]
    ratio, medians = statistics.median(ratios), map(statistics.median, zip(*times, strict=True))
    verdict = f"at most {target:.2f}x: {'met' if ratio <= target else 'MISSED'}" if target else ""
    return [
        name,
        *(f"{each:.3f}" for each in medians),
        f"{ratio:.2f}x",
        f"{min(ratios):.2f} to {max(ratios):.2f}",
        verdict,
    ]


def konduit_files() -> list[str]:
    """The script of the tests, which loads the detector, as it is and with the mark after that."""
    shutil.copytree(HERE.parent / "tests/files/konduit", FOLDER, dirs_exist_ok=True)
    (models := FOLDER / "Ultra-Light-Fast-Generic-Face-Detector-1MB" / "models" / "onnx").mkdir(parents=True)
    shutil.copy(faces.FACES / "version-RFB-640.onnx", models)
    script = (FOLDER / "detect_image.py").read_text()
    (FOLDER / "marked.py").write_text(script.replace(MARK_BEFORE, f"# haizen: per request\n{MARK_BEFORE}"))
    step = {"type": "PYTHON", "python_inputs": {"image": "STR"}, "python_outputs": {"num_boxes": "STR"}}
    return [
        str(written(f"{name}.yaml", {"steps": {"detect": step | {"python_code_path": f"{name}.py"}}}))
        for name in ("detect_image", "marked")
    ]


def compare(rounds: int, seconds: int) -> str:
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir(parents=True)
    detector, photo = str(faces.compile_bundle()), faces.CONNECTION_LIMITER.files[0]
    models = {
        "faces": {"source": detector, "parameters": {"top_k": 3}},
        "crops": {
            "source": f"{STEPS}:crop",
            "each": "faces",
            "inputs": {"photo": "input", "box": "item.box"},
        },
        "labels": {"source": CLASSIFIER, "each": "crops", "parameters": {"top_k": 1}},
    }
    cases = [
        (Workload("detect, crop, classify", 1, [photo]), {"steps": models}, "DetectCropClassify", TARGET),
        (
            Workload("shrink, grey, histogram", 1, [photo]),
            chain("shrink", "grey", "histogram"),
            "shrink_grey_histogram",
            TARGET,
        ),
        (
            Workload("three empty steps", 1, [written("one.json", 1)], "application/json"),
            chain(*["nothing"] * 3),
            "nothing_thrice",
            None,
        ),
    ]
    fused = [["steps", "pipeline, p50 ms", "one function", "ratio", "range over rounds", "target"]]
    for workload, graph, function, target in cases:
        sources = [str(written("graph.yaml", graph)), f"{STEPS}:{function}"]
        times = latencies(sources, workload, rounds, seconds, DETECTOR=detector, CLASSIFIER=CLASSIFIER)
        fused.append(row(workload.name, times, target))
    body = written("image.json", {"image": base64.b64encode(photo.read_bytes()).decode()})
    times = latencies(konduit_files(), Workload("Konduit", 1, [body], "application/json"), rounds, seconds)
    scripts = [
        ["script", "run whole, p50 ms", "with a set-up", "ratio", "range over rounds"],
        row("face count", times)[:-1],
    ]
    return f"{markdown(fused)}\n\n{markdown(scripts)}"
