"""tag-text, answer and fill-mask are recognised, and work wherever a model can be asked."""

import json
import shutil
from types import SimpleNamespace

import jsonschema
import numpy as np
import onnx
import pytest
import tritonclient.http
from every_protocol import PROTOCOLS, Case
from in_process import Checked
from openapi_spec_validator import validate
from support import message_of, serve, succeed
from tiny_hub_models import as_a_sentence_model, tiny_text_model, without_pytorch

from haizen.artifacts.locate import locate
from haizen.compiler.importers.base import Imported
from haizen.compiler.importers.encoders.importing import import_encoder
from haizen.compiler.importers.onnx_task import with_its_task
from haizen.core.errors import Cancelled
from haizen.core.model_spec import CompileOrder, ModelSpec
from haizen.core.predictor import Call
from haizen.runtime.python.load import load_predictor
from haizen.tasks.config_files import UnknownTask
from haizen.tasks.recognition import recognise

LONG = "Anna lives in Paris and works in London where the cat is good " * 14
# For each task: the head, two instances, and a field of the answer.
TASKS = {
    "tag-text": ("TokenClassification", ["Anna lives in Zürich", "the cat of 東京 is good"], "text"),
    "answer": (
        "QuestionAnswering",
        [{"question": "who", "context": "Anna lives in Zürich"}, {"question": "where", "context": LONG}],
        "answer",
    ),
    "fill-mask": ("MaskedLM", ["the [MASK] is good", "Anna lives in [MASK]" + LONG], "sequence"),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("heads")
    for name, (head, _, _) in TASKS.items():
        tiny_text_model(folder / name, "bert", head, labels=("O", "B-X", "I-X", "B-Y") * (name == "tag-text"))
    return folder


@pytest.fixture(scope="module")
def expected(folder):
    """The reference's answers, which the tasks' own tests compare with transformers."""
    return {name: list(map(Checked(folder / name), instances)) for name, (_, instances, _) in TASKS.items()}


@pytest.fixture(scope="module")
def server(folder):
    with serve(*(folder / name for name in TASKS), env=without_pytorch(folder), grpc=True) as server:
        yield server


def fields(answers, name):
    return [fields(each, name) for each in answers] if isinstance(answers, list) else answers[name]


@pytest.mark.parametrize("name", TASKS)
@pytest.mark.parametrize("protocol", [each for each in PROTOCOLS if each != "tensorflow serving grpc"])
def test_it_answers_on_every_protocol(server, expected, protocol, name):
    _, instances, field = TASKS[name]
    rows = list(map(json.dumps, instances)) if name == "answer" else instances
    case = Case("input" if name == "answer" else "text", rows, field, None)
    found = PROTOCOLS[protocol](SimpleNamespace(server=server), name, case)
    # Tensors fill shorter lists of entities with empty strings.
    found = [list(filter(None, each)) if isinstance(each, list) else each for each in found]
    assert found == fields(expected[name], field)


def infer(server, name, tensors, **options):
    inputs = [
        tritonclient.http.InferInput(key, list(a.shape), "BYTES" if a.dtype.hasobject else "INT64")
        for key, a in tensors.items()
    ]
    with tritonclient.http.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        return client.infer(
            name, [each.set_data_from_numpy(tensors[each.name()]) for each in inputs], **options
        )


def test_several_answers_are_a_second_axis_of_the_tensors(server):
    asked = [{"question": "who", "context": context} for context in ("Anna", "Anna lives")]
    given = {"input": np.array(list(map(json.dumps, asked)), object)}
    result = infer(server, "answer", given, parameters={"top_k": 2})
    lists = server.answer(json={"instances": asked}, path="/predict/answer?top_k=2")["predictions"]
    assert result.as_numpy("end").tolist() == [[4, -1], fields(lists[1], "end")]


def test_a_masked_language_model_still_answers_bare_tensors(server, folder):
    ids = np.array([[2, 9, 4, 3]])
    given = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    size = json.loads((folder / "fill-mask/config.json").read_text())["vocab_size"]
    assert infer(server, "fill-mask", given).as_numpy("logits").shape == (1, 4, size)


def test_openapi_describes_the_answers(server):
    validate(document := server.get("/openapi.json").json())
    for name, (_, instances, _) in TASKS.items():
        replies = document["paths"][f"/predict/{name}"]["post"]["responses"]
        body = json.dumps(instances[0]) if name == "answer" else instances[0]
        for query in ("", "?top_k=2"):
            answer = server.answer(body, f"/predict/{name}{query}")
            jsonschema.validate(answer, replies["200"]["content"]["application/json"]["schema"])


def test_bad_input_is_a_400(server):
    assert "[MASK]" in message_of(server.post("a <mask>", "/predict/fill-mask"), 400)
    asked = {"question": LONG, "context": "Anna"}
    assert "question is too long" in message_of(server.post(path="/predict/answer", json=asked), 400)


@pytest.mark.usefixtures("server")  # It has compiled them.
@pytest.mark.parametrize("name", TASKS)
def test_it_runs_as_a_batch_job(folder, expected, tmp_path, name):
    _, instances, field = TASKS[name]
    (given := tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, instances)))
    succeed(
        "batch", folder / name, given, "-o", output := tmp_path / "out.jsonl", env=without_pytorch(folder)
    )
    found = [json.loads(line)["prediction"] for line in output.read_text().splitlines()]
    assert fields(found, field) == fields(expected[name], field)


@pytest.mark.usefixtures("server")
def test_a_long_text_reports_progress_and_stops_when_its_client_leaves(folder, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", without_pytorch(folder)["PYTHONPATH"])
    predictor = load_predictor(CompileOrder("tag-text", ModelSpec(source=str(folder / "tag-text"))))
    call = Call(predictor.description.signatures[0], [LONG * 80], {})
    # A run has at most 64 windows, so this text takes more runs than there are answers here.
    wanted = [False, True, True, True, True]
    call.is_wanted = wanted.pop
    (outcome,) = predictor.predict([call], alone=True)
    assert isinstance(outcome, Cancelled)
    assert not wanted


def edited(folder, tmp_path, file="config.json", **changes):
    copy = shutil.copytree(folder, tmp_path / "model")
    (copy / file).write_text(json.dumps(json.loads((copy / file).read_text()) | changes))
    return copy


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("tag-text", {"problem_type": "multi_label_classification"}, "cannot be grouped"),
        ("tag-text", {"model_type": "layoutlm"}, "place on a page"),
        ("answer", {"file": "tokenizer_config.json", "padding_side": "left"}, "context before the question"),
        ("fill-mask", {"vocab_size": None}, "no vocab_size"),
    ],
)
def test_a_refusal_gives_the_reason_of_the_models_own_task(folder, tmp_path, name, changes, reason):
    with pytest.raises(UnknownTask, match=reason):
        recognise(locate(str(edited(folder / name, tmp_path, **changes))), "text")


def test_a_masked_language_model_with_modules_is_an_embedding(folder, tmp_path):
    model = as_a_sentence_model(edited(folder / "fill-mask", tmp_path))
    assert recognise(locate(str(model)), "text").task_name == "embed"


@pytest.mark.parametrize("name", TASKS)
def test_an_onnx_export_has_the_task_only_if_it_has_the_head(folder, expected, tmp_path, name):
    def exported(source):
        graph = onnx.ModelProto()
        graph.CopyFrom(import_encoder(locate(str(source)), ()).graph)
        return Checked(folder / name, with_its_task(Imported(graph), locate(str(folder / name))))

    _, instances, field = TASKS[name]
    assert fields(exported(folder / name)(instances[0]), field) == fields(expected[name][0], field)
    headless = exported(tiny_text_model(tmp_path / "encoder"))
    assert headless.model.task.task_name == "tensors"
    assert "and not the scores of a model" in headless.notes
