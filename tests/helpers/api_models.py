"""One tiny model of each task, as the endpoints of a haizen.yaml."""

import json

import joblib
import numpy as np
from detectors import spotter
from managed import model
from models import doubler, inverter, save_graph, tiny_resnet
from sklearn.linear_model import LinearRegression, LogisticRegression
from table_models import AMOUNTS, GRADES, NUMBERS
from tiny_hub_models import as_a_sentence_model, tiny_text_model, without_pytorch

COLOURS = ["red", "green", "blue"]
COLUMNS = ["length", "count"]
_LETTERS = """
    import time

    def predict(text: str):
        if text == "slowly":
            time.sleep(1)
        return {"fail": [float("nan")], "words": "no vector"}.get(text, [len(text), text.count("a")])
"""
# This model loads only once the file exists, so a test can see it unready for as long as it likes.
_LATE = """
    import os, time

    class Model:
        def load(self):
            while not os.path.exists({gate!r}):
                time.sleep(0.05)

        def predict(self, text):
            return [1.0]
"""


def _embedder(folder):
    """Its vectors are not normalised, so that a test can tell who normalised one."""
    as_a_sentence_model(tiny_text_model(folder), normalize=False)
    prompts = {"prompts": {"query": "query: ", "passage": "passage: "}}
    (folder / "config_sentence_transformers.json").write_text(json.dumps(prompts))
    return folder


def _reranker(folder):
    return tiny_text_model(folder, head="SequenceClassification", num_labels=1)


def _fitted(path, estimator, targets):
    path.parent.mkdir()
    joblib.dump(estimator.fit(NUMBERS[COLUMNS], targets), path)
    return path


def _pipeline(folder):
    model(folder, "def double(vector: list[float]):\n    return [2 * each for each in vector]\n", "steps.py")
    steps = {
        "letters": {"source": model(folder, _LETTERS).name, "inputs": "text"},
        "doubled": {"source": "steps.py:double", "inputs": "letters"},
    }
    pipeline = {"inputs": {"text": "text"}, "steps": steps, "outputs": "doubled"}
    (folder / "pipeline.yaml").write_text(json.dumps(pipeline))
    return folder / "pipeline.yaml"


def every_task(folder, gate):
    """Returns each endpoint's settings, and one more model, which is not ready until `gate` exists."""
    pixels = "(float[N, 3, 16, 16] x)"
    means = f"{pixels} => (float[N, 3] y) {{ y = ReduceMean<axes = [2, 3], keepdims = 0>(x) }}"
    planes = f"{pixels} => (float[N, 3, 16, 16] y) {{ y = Mul(x, ten) }}"
    entities, verdicts = ["O", "B-PER", "I-PER", "B-LOC"], ["contradiction", "neutral", "entailment"]
    spots = {"layout": "ssd", "resize": "stretch", "mean": 0, "std": 255, "labels": COLOURS}
    sources = {
        "vectors": _embedder(folder / "vectors"),
        "ranker": _reranker(folder / "ranker"),
        "nli": tiny_text_model(folder / "nli", head="SequenceClassification", labels=verdicts),
        "ner": tiny_text_model(folder / "ner", head="TokenClassification", labels=entities),
        "qa": tiny_text_model(folder / "qa", head="QuestionAnswering"),
        "mask": tiny_text_model(folder / "mask", head="MaskedLM"),
        "photos": tiny_resnet(folder / "photos"),
        "spots": spotter(folder / "spots/m.onnx", "ssd"),
        "negative": inverter(folder / "negative/m.onnx"),
        "colours": save_graph(folder / "colours/m.onnx", means),
        "regions": save_graph(folder / "regions/m.onnx", planes, ten=np.float32(10)),
        "grades": _fitted(folder / "grades/m.joblib", LogisticRegression(), GRADES),
        "amounts": _fitted(folder / "amounts/m.joblib", LinearRegression(), AMOUNTS),
        "bare": doubler(folder / "bare/m.onnx"),
        "letters": model(folder / "letters", _LETTERS),
        "doubled": _pipeline(folder / "doubled"),
    }
    settings = {
        "spots": {"detection": spots},
        "negative": {"task": "image-to-image", "pixel_range": [-1, 1]},
        "colours": {"task": "embed-image", "preprocess": "0-1"},
        "regions": {"task": "segment", "preprocess": "0-1"},
    }
    # Hiding PyTorch spares each compile its import. SciPy cannot bear that, so not all endpoints have it.
    for name in ("vectors", "ranker", "nli", "ner", "qa", "mask", "photos"):
        settings[name] = {"env": without_pytorch(folder)}
    endpoints = {name: {"source": str(source)} | settings.get(name, {}) for name, source in sources.items()}
    return endpoints, model(folder / "late", _LATE.format(gate=str(gate)))
