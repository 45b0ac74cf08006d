"""`haizen inspect`, on every kind of source."""

import functools
import json
import pickle
import tarfile
import threading
import zipfile
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from mock_hub import mock_hub
from models import doubler, save_graph
from support import succeed

from haizen.app.inspection.report import Inspection, render
from haizen.app.inspection.sources import inspect_source
from haizen.app.inspection.tasks import with_a_named_task
from haizen.core.errors import SetupError
from haizen.core.model_spec import ModelSpec
from haizen.tasks.base import TASKS

PIXELS = "(float[N, 3, 8, 8] x) => (float[N, 3] y) { y = ReduceMean<axes = [2, 3], keepdims = 0>(x) }"
MINILM = {
    "config.json": {"architectures": ["BertModel"], "model_type": "bert", "max_position_embeddings": 64},
    "modules.json": [
        {"path": "", "type": "sentence_transformers.models.Transformer"},
        {"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"},
    ],
    "1_Pooling/config.json": {"pooling_mode_mean_tokens": True},
    "tokenizer.json": {},
    "model.safetensors": bytes(3_200_000),
    "pytorch_model.bin": bytes(3_200_000),
    "onnx/model.onnx": bytes(3_200_000),
}
RUNS = "open('ran', 'w')\n"


@pytest.fixture(autouse=True)
def no_code_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    assert not (tmp_path / "ran").exists()


def inspected(source, **settings):
    return inspect_source(ModelSpec(source=str(source), **settings).order("m"))


def test_the_labels_beside_a_state_dict_are_shown(tmp_path):
    (tmp_path / "best.pth").write_bytes(pickle.dumps({}, protocol=2))
    (tmp_path / "labels.txt").write_text("ant\nbee\n")
    found = inspected("best.pth", architecture="torchvision:resnet18", preprocess="imagenet")
    assert (found.task, found.labels) == ("classify-image", ("ant", "bee"))


def test_a_hub_model_is_described_with_no_weights_and_no_framework(tmp_path):
    with mock_hub(tmp_path) as hub:
        hub.repositories["me/mini"] = MINILM
        finished = succeed("inspect", "hf:me/mini", env={"PYTHONPROFILEIMPORTTIME": "1"})
        found = json.loads(succeed("inspect", "hf:me/mini", "--json").stdout)
    assert all(name.endswith(".json") for name in hub.fetched)
    imported = {line.rpartition("|")[2].strip() for line in finished.stderr.splitlines()}
    assert "haizen.tasks.recognition" in imported and not imported & {"torch", "transformers"}
    text = " ".join(finished.stdout.split())
    for words in (
        "task embed",
        "inputs text",
        "max_tokens 64",
        "/v1/embeddings",
        "download 3 MB",
        "no extra",
    ):
        assert words in text
    assert (found["task"], found["extra"], found["download_bytes"]) == ("embed", None, 3_200_000)
    assert "truncate" in [each["name"] for each in found["parameters"]]


def test_a_graph_with_and_without_the_flags_that_say_what_it_is(tmp_path):
    graph = save_graph(tmp_path / "m.onnx", PIXELS)
    bare = inspected(graph)
    assert (bare.task, bare.inputs, bare.download_bytes) == ("tensors", ("'x' (float32 [?, 3, 8, 8])",), 0)
    assert "--task classify-image --labels" in bare.notes[-1]
    flags = {"task": "classify-image", "preprocess": "imagenet"}
    found = inspected(graph, labels='["red", "green", "blue"]', **flags)
    assert (found.task, found.labels) == ("classify-image", ("red", "green", "blue"))
    assert "crop [8, 8]" in render(found) and "top_k" in render(found)
    with pytest.raises(SetupError, match="has 2 labels, but the model has 3 classes"):
        inspected(graph, labels='["red", "green"]', **flags)


def test_every_task_shows_what_it_takes_and_gives():
    for name in TASKS.names():
        found = with_a_named_task(Inspection(format=""), name)
        assert found.inputs and found.outputs, name


def test_stored_bundles_and_a_folder_of_versions(tmp_path, request):
    bundles = sorted((request.config.rootpath / "tests/formats").rglob("*.haizen"))
    assert bundles
    for found in map(inspected, bundles):
        assert found.format == "a haizen bundle" and found.task and found.inputs and found.outputs
    for number in ("1", "2"):
        (tmp_path / "m" / number).mkdir(parents=True)
    doubler(tmp_path / "m/1/model.onnx"), save_graph(tmp_path / "m/2/model.onnx", PIXELS)
    found = inspected(tmp_path / "m")
    assert "versions 1, 2" in found.notes[0] and "[?, 3, 8, 8]" in found.inputs[0]


class Hostile:
    def __reduce__(self):
        return open, ("ran", "w")


def test_code_and_pickles_are_read_but_never_run(tmp_path):
    code = (
        "def helper(): ...\nclass Model:\n def load(self): ...\n def predict(self, text: str) -> float: ..."
    )
    (tmp_path / "model.py").write_text(RUNS + code)
    found = inspected("model.py")
    assert (found.inputs, found.outputs) == (("Model.predict(text: str)",), ("float",))
    (tmp_path / "flow.py").write_text(RUNS + "import haizen\nflow = haizen.Pipeline()")
    assert "pipeline" in inspected("flow.py").format
    (tmp_path / "m.pkl").write_bytes(pickle.dumps(Hostile()))
    assert (inspected("m.pkl").task, inspected("m.pkl").extra) == ("rows", "sklearn")
    with zipfile.ZipFile("m.pt", "w") as archive:
        archive.writestr("m/constants.pkl", pickle.dumps(Hostile()))
    assert (inspected("m.pt").format, inspected("m.pt").extra) == ("a TorchScript model", "torch")
    with zipfile.ZipFile("weights.pth", "w") as archive:
        archive.writestr("weights/data.pkl", pickle.dumps({"fc.weight": Hostile()}))
    found = inspected(
        "weights.pth", architecture="torchvision:resnet18", task="classify-image", preprocess="imagenet"
    )
    assert (found.format, found.task, found.extra) == ("a PyTorch state_dict", "classify-image", "torch")
    with pytest.raises(SetupError, match="--architecture"):
        inspected("weights.pth")
    (tmp_path / "bad.py").write_text("def (")
    with pytest.raises(SetupError, match=r"bad\.py is not valid Python"):
        inspected("bad.py")


def test_the_platforms_archives(tmp_path):
    with zipfile.ZipFile("m.mar", "w") as archive:
        archive.writestr(
            "MAR-INF/MANIFEST.json", json.dumps({"model": {"modelName": "a", "handler": "h.py"}})
        )
        archive.writestr("h.py", RUNS)
    found = inspected("m.mar")
    assert (
        "TorchServe" in found.format and "h.py" in found.inputs[0] and "POST /predictions/m" in found.routes
    )
    (tmp_path / "inference.py").write_text(RUNS + "def model_fn(folder): ...")
    for name, file, place in [
        ("code.tar.gz", "inference.py", "code/inference.py"),
        ("graph.tar.gz", doubler(tmp_path / "m.onnx"), "model.onnx"),
    ]:
        with tarfile.open(name, "w:gz") as archive:
            archive.add(file, place)
    (tmp_path / "logged").mkdir()
    (tmp_path / "logged/MLmodel").write_text("flavors: {python_function: {loader_module: mlflow.sklearn}}")
    assert inspected("logged").format == "an MLflow model, which mlflow.sklearn loads"
    assert "model_fn" in inspected("code.tar.gz").inputs[0]
    assert inspected("graph.tar.gz").inputs == inspected("m.onnx").inputs


def test_a_pipeline_shows_its_steps_and_is_refused_with_any_of_them(tmp_path):
    (tmp_path / "model.py").write_text(RUNS + "def predict(vector): ...")
    steps = "inputs: {words: text}\nsteps:\n  a: {source: 'hf:me/%s'}\n  b: {source: model.py}"
    with mock_hub(tmp_path) as hub:
        hub.repositories = {"me/mini": MINILM, "me/llama": {"m.gguf": b"GGUF"}}
        (tmp_path / "p.yaml").write_text(steps % "mini")
        found = inspected("p.yaml")
        (tmp_path / "p.yaml").write_text(steps % "llama")
        with pytest.raises(SetupError, match="step 'a': hf:me/llama holds only GGUF"):
            inspected("p.yaml")
    assert [(step.name, step.task) for step in found.steps] == [("a", "embed"), ("b", None)]
    assert (found.inputs, found.download_bytes) == (("words (text)",), 3_200_000)


def test_a_url_is_only_asked_for_its_size(tmp_path):
    methods = []

    class Files(SimpleHTTPRequestHandler):
        def log_request(self, *arguments):
            methods.append(self.command)

    size = doubler(tmp_path / "m.onnx").stat().st_size
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Files, directory=tmp_path)) as site:
        threading.Thread(target=site.serve_forever, args=(0.01,), daemon=True).start()
        try:
            found = inspected(f"http://127.0.0.1:{site.server_port}/m.onnx?signature=SECRET")
            with pytest.raises(SetupError, match="answered 404"):
                inspected(f"http://127.0.0.1:{site.server_port}/none.onnx")
        finally:
            site.shutdown()
    assert (found.format, found.download_bytes, methods) == ("an ONNX graph, by its name", size, ["HEAD"] * 2)
    assert "SECRET" not in render(found)
