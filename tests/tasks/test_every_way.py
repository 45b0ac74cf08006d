"""Each task, with its own parameters, answers alike on /predict, in a job, in a pipeline and in-process."""

import base64
import csv
import json
from typing import Any, NamedTuple

import numpy as np
import pytest
import yaml
from managed import managed
from models import save_graph
from pictures import picture, saved
from support import message_of, predictions
from tiny_hub_models import tiny_image_model, tiny_text_model

import haizen
from haizen.compiler import prepare
from haizen.core.errors import BadInput, SetupError
from haizen.core.messages import Request
from haizen.core.model_spec import CompileOrder, ModelSpec
from haizen.core.predictor import PREDICTORS
from haizen.platforms.konduit.worker.codec import KonduitCodec
from haizen.runtime.pipelines.checking import Checker
from haizen.runtime.pipelines.graph import Definition, Step, graph_of

pytestmark = pytest.mark.slow

TEXT = "anna lives in paris, the capital of france"
QUESTION = "who lives in paris"
DOCUMENTS = ["a good film", "anna works in berlin", TEXT]
LABELS = ["city", "film", "dog"]
PHOTO = saved(picture(48, 40), "PNG")


class Case(NamedTuple):
    settings: dict[str, Any]
    instance: Any
    parameters: dict[str, Any]  # These change the answer.


CASES = {
    "embed": Case({"source": "masked", "pooling": "mean"}, TEXT, {"dimensions": 4, "normalize": True}),
    "rerank": Case(
        {"source": "one-label", "task": "rerank"},
        {"query": QUESTION, "documents": DOCUMENTS},
        {"top_k": 2, "raw_scores": True},
    ),
    "pair": Case(
        {"source": "nli", "task": "classify-text"},
        {"text": TEXT, "text_pair": QUESTION},
        {"function_to_apply": "none"},
    ),
    "zero-shot": Case({"source": "nli"}, {"text": TEXT, "labels": LABELS}, {"multi_label": True}),
    "tag-text": Case({"source": "tagger"}, TEXT, {"aggregation_strategy": "none", "ignore_labels": []}),
    "answer": Case({"source": "reader"}, {"question": QUESTION, "context": TEXT}, {"top_k": 2}),
    "fill-mask": Case({"source": "masked"}, "anna lives in [MASK]", {"targets": ["paris", "london"]}),
    "embed-image": Case(
        {"source": "vit", "task": "embed-image", "pooling": "cls"}, PHOTO, {"normalize": True}
    ),
    "segment": Case({"source": "channels.onnx", "task": "segment", "preprocess": "0-1"}, PHOTO, {}),
}
STEPS = f"""
import numpy as np

def retrieve(query: str):
    return np.array({DOCUMENTS})
"""


def every_task():
    """A pipeline with a step for each case, whose instances are its inputs and whose parameters constants."""
    inputs, steps = {}, {}
    for name, (settings, instance, parameters) in CASES.items():
        wires = (
            {field: f"{name}-{field}" for field in instance} if isinstance(instance, dict) else f"{name}-in"
        )
        inputs |= dict.fromkeys(wires.values() if isinstance(wires, dict) else [wires], "any")
        steps[name] = settings | {"inputs": wires, "parameters": parameters}
    # Two steps differ: a function retrieves the documents, an input sets top_k, and the labels are constant.
    del inputs["rerank-documents"], inputs["zero-shot-labels"]
    inputs["rerank-top_k"] = "any"
    steps["found"] = {"source": "steps.py:retrieve", "inputs": "rerank-query"}
    steps["rerank"]["inputs"] |= {"documents": "found", "top_k": "rerank-top_k"}
    steps["rerank"]["parameters"] = {"raw_scores": True}
    steps["zero-shot"] |= {"inputs": "zero-shot-text", "parameters": {"labels": LABELS, "multi_label": True}}
    return {"inputs": inputs, "steps": steps, "outputs": list(CASES)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    tiny_text_model(folder / "masked", head="MaskedLM")
    tiny_text_model(folder / "one-label", head="SequenceClassification", num_labels=1)
    nli = ("contradiction", "neutral", "entailment")
    tiny_text_model(folder / "nli", head="SequenceClassification", labels=nli)
    tiny_text_model(folder / "tagger", head="TokenClassification", labels=("O", "B-PER", "I-PER"))
    tiny_text_model(folder / "reader", head="QuestionAnswering")
    tiny_image_model(folder / "vit")
    save_graph(folder / "channels.onnx", "(float[N, 3, 32, 32] x) => (float[N, 3, 32, 32] y) { y = Neg(x) }")
    (folder / "steps.py").write_text(STEPS)
    (folder / "all.yaml").write_text(yaml.safe_dump(every_task(), sort_keys=False))
    models = {name: case.settings for name, case in CASES.items()} | {"all": {"source": "all.yaml"}}
    (folder / "haizen.yaml").write_text(yaml.safe_dump({"endpoints": models}))
    return folder


@pytest.fixture(scope="module")
def launches(folder):
    """Compiles the models here, where the libraries are imported already. The rest find them cached."""
    specs = {
        name: ModelSpec(**case.settings | {"source": str(folder / case.settings["source"])})
        for name, case in CASES.items()
    }
    return {name: prepare.prepare(CompileOrder(name, spec)) for name, spec in specs.items()}


@pytest.fixture(scope="module")
def server(folder, launches, home):
    """It has its own state, so that its endpoints and jobs reach no other test, and shares the builds."""
    (own := folder / "home").mkdir(0o700)
    (own / "cache").mkdir(0o700)
    (own / "cache/builds").symlink_to(home / "cache/builds")
    with managed(own, "--config", folder / "haizen.yaml") as server:
        yield server


def predictor_of(launch):
    return PREDICTORS[launch.predictor](**launch.arguments, is_lazy=True)


def as_json(instance):
    return {"b64": base64.b64encode(instance).decode()} if isinstance(instance, bytes) else instance


def served(server, name, parameters=None):
    case = CASES[name]
    body = {"instances": [as_json(case.instance)]}
    body["parameters"] = case.parameters if parameters is None else parameters
    return server.answer(json=body, path=f"/predict/{name}")["predictions"][0]


def about(answer):
    if isinstance(answer, dict):
        return {name: about(each) for name, each in answer.items()}
    if isinstance(answer, list):
        return list(map(about, answer))
    return pytest.approx(answer, abs=1e-4) if isinstance(answer, float) else answer


def job_answers(server, name, given, **options):
    output = given.with_name(f"{given.name}.out.jsonl")
    job = server.api.wait_for_job(server.api.start_job(name, given, output, **options)["id"])
    assert job["state"] == "succeeded", job
    return [json.loads(line)["prediction"] for line in output.read_text().splitlines()]


def write_csv(path, *rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


@pytest.mark.parametrize("name", CASES)
def test_a_loaded_model_answers_as_the_server_does(server, folder, name):
    settings, instance, parameters = CASES[name]
    model = haizen.load(**settings | {"source": folder / settings["source"]})
    assert model(instance, **parameters) == about(served(server, name))
    assert not parameters or served(server, name, {}) != about(served(server, name))
    if name == "zero-shot":
        assert model.batch([TEXT], labels=np.array(LABELS), **parameters) == [about(served(server, name))]


@pytest.mark.parametrize("name", CASES)
def test_a_batch_job_answers_as_the_server_does(server, tmp_path, name):
    """An instance with fields comes as a table, whose columns are in another order and include an id."""
    _, instance, parameters = CASES[name]
    if isinstance(instance, dict):
        cells = [each if isinstance(each, str) else json.dumps(each) for each in instance.values()]
        given = write_csv(tmp_path / "in.csv", [*reversed(instance), "id"], [*reversed(cells), "7"])
    else:
        (given := tmp_path / "in.jsonl").write_text(json.dumps(as_json(instance)))
    assert job_answers(server, name, given, parameters=parameters) == [about(served(server, name))]


def test_a_job_takes_objects_as_lines_and_a_field_for_all_its_rows(server, tmp_path):
    (lines := tmp_path / "in.jsonl").write_text(json.dumps(CASES["answer"].instance))
    assert job_answers(server, "answer", lines) == [about(served(server, "answer", {}))]
    table = write_csv(tmp_path / "in.csv", ["id", "review"], [1, TEXT])
    found = job_answers(server, "zero-shot", table, parameters={"labels": LABELS}, columns=["review"])
    assert found == [about(served(server, "zero-shot", {}))]
    job = server.api.start_job("rerank", table, tmp_path / "refused.jsonl", header=True)
    assert "each of the model's fields: query, documents" in server.api.wait_for_job(job["id"])["error"]


def test_a_pipeline_answers_as_the_server_does(server):
    given = {"rerank-top_k": 2}
    for name, (_, instance, _) in CASES.items():
        fields = instance if isinstance(instance, dict) else {"in": as_json(instance)}
        given |= {f"{name}-{field}": value for field, value in fields.items()}
    given = {name: given[name] for name in every_task()["inputs"]}
    assert server.answer(json=given, path="/predict/all") == {
        name: about(served(server, name)) for name in CASES
    }
    assert "'dimensions'" in message_of(server.post(json=given, path="/predict/all?dimensions=2"), 400)


@pytest.mark.parametrize(
    ("name", "step", "reason"),
    [
        ("rerank", {"inputs": {"query": "text"}}, "nothing gives it 'documents'"),
        ("rerank", {"inputs": {"query": "text", "docs": "texts"}}, "it takes no 'docs'"),
        ("rerank", {"inputs": {"query": "text", "documents": "text"}}, "'documents' takes a list"),
        ("rerank", {"inputs": "text"}, "it takes an object with query, documents, but text is text"),
        ("rerank", {"inputs": ("query",), "parameters": {"documents": "a"}}, "'documents' takes a list"),
        ("answer", {"inputs": {"question": "text"}, "parameters": {"question": "?"}}, "both an input and a"),
        ("embed", {"parameters": {"dimensions": 0}}, "dimensions must be a whole number from 1"),
        ("embed", {"inputs": {"text": "text", "normalize": "texts"}}, "'normalize' takes a boolean"),
        ("tag-text", {"parameters": {"aggregation_strategy": "best"}}, "must be one of"),
    ],
)
def test_a_step_that_does_not_fit_its_model_is_refused_at_the_start(launches, name, step, reason):
    description = predictor_of(launches[name]).description
    inputs = {"text": "text", "texts": "list", "query": "text"}
    graph = graph_of(Definition({"m": Step(source="m", **step)}, inputs), "test")
    with pytest.raises(SetupError, match=reason):
        Checker(graph, {"m": description})


def test_haizen_predict_passes_any_parameter(server, tmp_path):
    (file := tmp_path / "in.txt").write_text(TEXT)
    flags = "--parameter", "dimensions=4", "--parameter", "normalize=true"
    url = f"{server.url}/predict/embed"
    assert predictions(url, file, *flags) == [about(served(server, "embed"))]


@pytest.mark.parametrize("name", CASES)
def test_the_platforms_routes_answer_as_predict_does(server, launches, name):
    instance, expected = CASES[name].instance, about(served(server, name, {}))
    body = instance if isinstance(instance, bytes) else json.dumps(instance).encode()
    body = instance.encode() if isinstance(instance, str) else body
    assert server.answer(path=f"/predictions/{name}", files={"data": body}) == expected
    lines = {"content-type": "application/jsonlines"}
    reply = server.answer(json.dumps(as_json(instance)), f"/endpoints/{name}/invocations", headers=lines)
    assert reply == {"predictions": [expected]}

    # Konduit's routes name no model, so its codec is called here.
    predictor = predictor_of(launches[name])
    row = instance if isinstance(instance, dict) else {"default": as_json(instance)}

    def konduit(form):
        request = Request(json.dumps(row).encode(), [], f"{form}/json".encode())
        call, encode = KonduitCodec().decode(request, predictor.description)
        return encode(call, predictor.predict([call], alone=True)[0]).body

    assert json.loads(konduit("json")) == (expected if name == "answer" else [{"default": expected}])
    if name in ("rerank", "tag-text", "segment"):
        with pytest.raises(BadInput, match="does not form one array; ask for JSON"):
            konduit("numpy")
