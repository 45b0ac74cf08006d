"""How soon a model that is downloaded, but not compiled, gives its first answer and is ready."""

import json
import shutil
import statistics
import time
from argparse import Namespace
from pathlib import Path

import numpy as np
import servers
from load import MODELS, WORK, turns
from results import TARGET_COLUMNS, markdown, ratio_row
from transformer_cases import SOURCES

MODELS_TO_START = {"ResNet-50": servers.MODEL, "MiniLM": f"hf:{SOURCES['minilm']}"}
TARGET, _POLL_SECONDS = 0.25, 0.2
_QUESTION = MODELS / "question.txt"


def prepare(options: Namespace) -> None:
    MODELS.mkdir(parents=True, exist_ok=True)
    _QUESTION.write_text("How many points did the home team score?")
    for source in MODELS_TO_START.values():
        servers.download(source)


def _numbers(reply: bytes) -> list[float]:
    """An embedding's vector, or a classifier's best class and its score."""
    answer = json.loads(reply)
    return [answer[0]["index"], answer[0]["score"]] if isinstance(answer[0], dict) else answer


def _start(name: str, body: Path, content_type: str) -> tuple[float, float]:
    """Returns the seconds from the launch to the first answer, and to readiness."""
    server = servers.with_empty_cache(servers.haizen(f"first-{name}", WORK, MODELS_TO_START[name]), WORK)
    launched = time.monotonic()
    try:
        server.launch()
        server.wait_until(lambda: server.answers(body, content_type), _POLL_SECONDS)
        answered = time.monotonic() - launched
        early = _numbers(server.post(body, content_type))
        server.wait_until(server.is_ready, _POLL_SECONDS)
        ready = time.monotonic() - launched
        if not np.allclose(early, _numbers(server.post(body, content_type)), rtol=0, atol=1e-3):
            raise RuntimeError(f"{name} answered differently before it was ready")
    finally:
        server.stop()
    # The other parts serve the same float32 models, and so need not compile them again.
    for build in (server.folder / "home" / "cache" / "builds").iterdir():
        if build.is_dir() and not (shared := WORK / "home" / "cache" / "builds" / build.name).exists():
            shutil.copytree(build, shared)
    return answered, ready


def compare(options: Namespace) -> str:
    bodies = {"ResNet-50": (options.photos[0], "image/jpeg"), "MiniLM": (_QUESTION, "text/plain")}
    seconds: dict[str, list[tuple[float, float]]] = {name: [] for name in MODELS_TO_START}
    for name in turns(MODELS_TO_START, options.starts, "first answers"):
        seconds[name].append(_start(name, *bodies[name]))
    table, targets = [["model", "s to first answer", "s until ready"]], [TARGET_COLUMNS]
    for name, starts in seconds.items():
        answered, ready = map(list, zip(*starts, strict=True))
        table.append([name, *(f"{statistics.median(each):.1f}" for each in (answered, ready))])
        targets.append(ratio_row(f"{name}: first answer / ready", answered, ready, TARGET, is_ceiling=True))
    return f"{markdown(table)}\n\n{markdown(targets)}"
