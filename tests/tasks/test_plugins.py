"""A task and a modality from another package work everywhere, with no line of haizen's changed."""

import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import grpc
import jsonschema
import numpy as np
import pytest
import tritonclient.http
from bundle_files import manifest_of
from every_protocol import PROTOCOLS, Case
from models import save_graph
from openapi_spec_validator import validate
from support import FILES, error_line, message_of, serve, succeed

from haizen.compiler import cache
from haizen.compiler.importers.base import Recipe
from haizen.core.model_spec import ModelSpec
from haizen.core.registry import Registry
from haizen.protocols.protos import serving
from haizen.runtime.engines.batching import Batcher

INSTALLED = {"PYTHONPATH": str(FILES / "plugin")}
QUERIES = [{"query": "ab", "words": ["cd", "bb", "a"]}, {"query": "d", "words": ["dd", "a", "d"]}]
RANKED = [["bb", "a", "cd"], ["dd", "d", "a"]]
# The second has many more windows than any batch has rows.
WAVES = [b"WAVE" + bytes([0, 0, 9, 9, 9, 9, 0, 0]), b"WAVE" + bytes(600) + bytes([5] * 4) + bytes(10)]
CASES = {
    "rank": Case("input", list(map(json.dumps, QUERIES)), "word", RANKED),
    "peak": Case("wave", WAVES, "start", [2, 600]),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The files in rank/ describe their task. A bare graph is told its task, and compiled with samples."""
    folder = tmp_path_factory.mktemp("toys")
    text, weights = (
        "(float[N, 4] x) => (float[N, 1] y) { y = MatMul(x, w) }",
        np.float32([[1], [2], [3], [4]]),
    )
    graph = save_graph(folder / "rank/model.onnx", text, w=weights)
    (folder / "rank/toy_config.json").write_text('{"letters": "abcd"}')
    (folder / "samples").mkdir()
    for number in range(25):
        (folder / f"samples/{number}.wave").write_bytes(b"WAVE" + bytes(range(number, number + 9)))
    flags = "--task", "find-peak", "--samples", folder / "samples"
    report = succeed("compile", graph, *flags, "-o", folder / "peak.haizen", env=INSTALLED).stdout
    (folder / "report.txt").write_text(report)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with serve(folder / "rank", folder / "peak.haizen", env=INSTALLED, grpc=True) as server:
        yield server


def test_it_is_compiled_and_judged_by_its_own_rule(folder):
    report = (folder / "report.txt").read_text()
    assert "(find-peak)" in report
    assert "100.0% of 25 unseen" in report
    assert "pre-processing included: the same best row" in report
    assert "statistics of 25 samples" in report
    manifest = manifest_of(folder / "peak.haizen")
    assert (manifest["format"], manifest["model"]["task"]) == (6, {"type": "find-peak", "step": 2})
    assert manifest["model"]["rows_are_independent"]


def test_a_new_version_of_its_package_is_compiled_again(tmp_path, monkeypatch):
    keys = []
    for version in ("1", "1", "2"):
        info = tmp_path / str(len(keys)) / "toys.dist-info"
        shutil.copytree(FILES / "plugin/toys-1.dist-info", info)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: toys\nVersion: {version}\n")
        monkeypatch.syspath_prepend(info.parent)
        monkeypatch.setattr(cache, "TASKS", Registry("tasks"))  # A registry reads the packages only once.
        keys.append(cache.key_of_a_build(Recipe([], print), ModelSpec(), (), ()))
    assert keys[0] == keys[1] != keys[2]


def test_without_its_package_a_bundle_names_the_missing_task(folder):
    assert "'find-peak' is not among the installed tasks" in error_line("compile", folder / "peak.haizen")


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("protocol", [each for each in PROTOCOLS if each != "tensorflow serving grpc"])
def test_it_answers_on_every_protocol(server, protocol, name):
    found = PROTOCOLS[protocol](SimpleNamespace(server=server), name, CASES[name])
    assert np.asarray(found).tolist() == CASES[name].expected


def test_it_answers_on_tensorflow_servings_grpc(server):
    """The real client would import TensorFlow, which takes longer than all these tests."""
    request = serving.PredictRequest(model_spec={"name": "peak"})
    request.inputs["wave"].MergeFrom(
        type(request.inputs["wave"])(dtype="DT_STRING", tensor_shape={"dim": [{"size": 2}]}, string_val=WAVES)
    )
    with grpc.insecure_channel(server.grpc_address) as channel:
        reply = channel.unary_unary("/tensorflow.serving.PredictionService/Predict")(
            request.SerializeToString()
        )
    starts = serving.PredictResponse.FromString(reply).outputs["start"]
    assert (list(starts.int64_val) or np.frombuffer(starts.tensor_content, np.int64).tolist()) == [2, 600]


def test_it_answers_on_vertex_ais_route(server):
    path = "/v1/projects/p/locations/l/endpoints/rank:predict"
    answer = server.answer(json={"instances": QUERIES, "parameters": {"top_k": 1}}, path=path)
    assert answer["predictions"] == [[{"word": "bb", "score": 4}], [{"word": "dd", "score": 8}]]


def test_lists_of_different_lengths_are_filled_up_as_tensors(server):
    queries = np.array([json.dumps(each) for each in (QUERIES[0], {"query": "a", "words": ["a"]})], object)
    given = tritonclient.http.InferInput("input", [2], "BYTES").set_data_from_numpy(queries)
    with tritonclient.http.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        result = client.infer("rank", [given])
        assert [each["name"] for each in client.get_model_metadata("rank")["outputs"]] == [
            "word",
            "score",
            "count",
        ]
    assert result.as_numpy("score").tolist() == [[4, 1, 0], [1, 0, 0]]
    assert result.as_numpy("count").tolist() == [3, 1]


def test_bodies_are_read_by_the_modality_and_checked_by_the_task(server):
    peak = {"start": 2, "score": 90}
    assert server.answer(WAVES[0], "/predict/peak") == peak
    assert server.answer(path="/predict/peak", files={"file": WAVES[0]}) == peak
    assert "starts with WAVE" in message_of(server.post(b"RIFF1234", "/predict/peak"), 400)
    assert "with query, words" in message_of(server.post(path="/predict/rank", json=[3]), 400)
    assert "did you mean 'words'" in message_of(server.post(path="/predict/rank", json={"word": []}), 400)


def test_a_tasks_own_parameter_in_a_form_without_files_is_not_one_more_instance(server):
    fields = {"wave": (None, WAVES[0]), "origin": (None, "100")}
    assert server.answer(path="/predict/peak", files=fields) == {"start": 102, "score": 90}


def test_openapi_describes_it(server):
    validate(document := server.get("/openapi.json").json())
    rank, peak = (document["paths"][f"/predict/{name}"]["post"] for name in CASES)
    assert rank["parameters"][0]["description"] == "How many words to return"
    assert "application/octet-stream" in peak["requestBody"]["content"]
    body, answer = (
        each["content"]["application/json"]["schema"]
        for each in (rank["requestBody"], rank["responses"]["200"])
    )
    jsonschema.validate(QUERIES[0], body)
    jsonschema.validate(server.answer(json=QUERIES[0], path="/predict/rank"), answer)
    for value, schema in (({"query": "a"}, body), ([{"word": "a"}], answer)):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(value, schema)


@pytest.mark.usefixtures("server")  # It has compiled both.
def test_it_runs_as_a_batch_job(folder, tmp_path):
    def predictions(model, given):
        succeed("batch", folder / model, given, "-o", output := tmp_path / f"{model}.jsonl", env=INSTALLED)
        return [json.loads(line)["prediction"] for line in output.read_text().splitlines()]

    (tmp_path / "in.csv").write_text('id,words,query\n1,"[""cd"", ""bb"", ""a""]",ab\n')
    assert [each["word"] for each in predictions("rank", tmp_path / "in.csv")[0]] == RANKED[0]
    (tmp_path / "waves").mkdir()
    for number, wave in enumerate(WAVES):
        (tmp_path / f"waves/{number}.wave").write_bytes(wave)
    assert [each["start"] for each in predictions("peak.haizen", tmp_path / "waves")] == [2, 600]


def test_an_instance_of_many_rows_runs_in_batches_that_suit_the_build():
    shapes = []

    def run(feeds, alone):
        shapes.append(feeds["ids"].shape)
        return {"out": feeds["ids"] * 2}

    runner, ids = (
        SimpleNamespace(buckets=[{"ids": (4, 8)}, {"ids": (1, 6)}], run=run),
        np.arange(45).reshape(9, 5),
    )
    (outputs,) = Batcher(runner, 4, {"ids": 0}, splits=True).run([{"ids": ids}], alone=True)
    assert shapes == [(4, 8), (4, 8), (1, 6)]
    assert outputs["out"][:, :5].tolist() == (ids * 2).tolist()


def test_the_front_can_load_every_modality_without_an_array_library():
    code = (
        "import sys; from haizen.core.modality import MODALITIES; "
        "[MODALITIES[name]() for name in MODALITIES.names()]; print({'numpy', 'PIL'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
