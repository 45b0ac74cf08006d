"""The transformers that are raced: their workloads, their reference answers, and when an answer agrees."""

import dataclasses
import json
import shutil
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import texts
import tuned_peer
from load import MODELS, Workload

SOURCES = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "sentiment": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "rerank": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "vit": "google/vit-base-patch16-224",
}
_JSON, _SHORT_RUNS, _LONG_RUNS = "application/json", (32, 64, 128, 256), (256, 512, 1024)
_SCORE_TOLERANCE = 1e-3

# Takes a reply, the reference, and whether the entry may run int8. It judges each text or photo in the reply.
Judge = Callable[[object, list, bool], list[bool]]


@dataclass(frozen=True)
class Case:
    workload: Workload
    unseen: Workload
    reference: list
    judge: Judge
    targets: dict[str, float]  # By the peer's precision.
    budgets: tuple[int, ...]
    timed: int
    each_request: int = 1
    samples: Path | None = None


def _workload(name: str, clients: int, folder: Path, bodies: list, content_type: str = _JSON) -> Workload:
    folder.mkdir(parents=True, exist_ok=True)
    files = [folder / f"{number:03}" for number in range(len(bodies))]
    for file, body in zip(files, bodies, strict=True):
        file.write_text(json.dumps(body) if content_type == _JSON else body)
    return Workload(name, clients, files, content_type)


def same_vectors(reply: dict, reference: list, is_reduced: bool) -> list[bool]:
    vectors = np.array([each["embedding"] for each in sorted(reply["data"], key=lambda each: each["index"])])
    norms = np.linalg.norm(vectors, axis=1) * np.linalg.norm(reference, axis=1)
    return ((vectors * reference).sum(axis=1) / norms >= (0.99 if is_reduced else 0.9999)).tolist()


def same_scores(reply: list, reference: list, is_reduced: bool) -> list[bool]:
    scores = {each["index"]: each["score"] for each in reply}
    return [
        all(abs(scores.get(index, np.inf) - each) <= _SCORE_TOLERANCE for index, each in enumerate(reference))
    ]


def same_class(reply: list, reference: list, is_reduced: bool) -> list[bool]:
    return [reply[0]["index"] == int(np.argmax(reference))]


def minilm(options: Namespace) -> list[Case]:
    every, samples, unseen = texts.read(options.texts)

    def requests(some: texts.Texts) -> dict[str, list[list[str]]]:
        return {"queries": [[each] for each in some.questions], "documents": texts.dealt(some.paragraphs, 8)}

    calibration = samples.questions[:48] + samples.paragraphs[::4]
    reference = tuned_peer.prepare("minilm", "embed", SOURCES["minilm"], calibration, requests(unseen))
    cases, folder = [], MODELS / "minilm"
    for name, clients, target, *search in (
        ("queries", 32, 1.15, _SHORT_RUNS, 64, 1),
        ("documents", 4, 1.05, _LONG_RUNS, 2, 8),
    ):
        workloads = (
            _workload(
                name, clients, folder / kind, [{"model": "model", "input": x} for x in requests(some)[name]]
            )
            for kind, some in ((name, every), (f"unseen-{name}", unseen))
        )
        targets = {"float32": target, "int8": target}
        cases.append(
            Case(*workloads, reference[name], same_vectors, targets, *search, folder / "samples.txt")
        )
    (folder / "samples.txt").write_text("\n".join(samples.questions + samples.paragraphs))
    return cases


def sentiment(options: Namespace) -> list[Case]:
    questions = texts.read(options.texts)[0].questions
    workload = _workload("short texts", 32, MODELS / "questions", questions, "text/plain")
    checked = {"texts": [[each] for each in questions[:100]]}
    reference = tuned_peer.prepare("sentiment", "classify-text", SOURCES["sentiment"], [], checked)["texts"]
    unseen = dataclasses.replace(workload, files=workload.files[:100])
    return [Case(workload, unseen, reference, same_scores, {"float32": 1.25}, _SHORT_RUNS, 32)]


def rerank(options: Namespace) -> list[Case]:
    every = texts.read(options.texts)[0]
    groups = texts.dealt(every.paragraphs, 20)
    bodies = [
        {"query": each, "documents": groups[n % len(groups)]} for n, each in enumerate(every.questions[:60])
    ]
    workload = _workload("20 passages", 4, MODELS / "rerank", bodies)
    checked = {"pairs": [[(each["query"], text) for text in each["documents"]] for each in bodies[:6]]}
    reference = tuned_peer.prepare("rerank", "rerank", SOURCES["rerank"], [], checked)["pairs"]
    unseen = dataclasses.replace(workload, files=workload.files[:6])
    return [Case(workload, unseen, reference, same_scores, {"float32": 1.15}, _LONG_RUNS, 1)]


def vit(options: Namespace) -> list[Case]:
    """A photo costs half a second of a core, so there are few samples and few unseen photos."""
    samples, unseen = options.photos[::4][:75], options.photos[2::4][:50]
    checked = {"photos": [[str(each)] for each in unseen]}
    reference = tuned_peer.prepare(
        "vit", "classify-image", SOURCES["vit"], list(map(str, samples[::4])), checked
    )
    shutil.rmtree(folder := MODELS / "vit-samples", ignore_errors=True)
    folder.mkdir(parents=True)
    for photo in samples:
        shutil.copyfile(photo, folder / photo.name)
    workloads = Workload("photos", 4, options.photos), Workload("photos", 4, unseen)
    return [
        Case(*workloads, reference["photos"], same_class, {"float32": 1.1, "int8": 1.1}, (), 2, 1, folder)
    ]


CASES = {"minilm": minilm, "sentiment": sentiment, "rerank": rerank, "vit": vit}
