"""A Triton model's folder: each key of its config.pbtxt is honoured, harmless or refused by name."""

import base64
import json

import numpy as np
import pytest
from models import doubler, save_graph
from support import error_line, plain_message_of, predictions, serve

from haizen.artifacts.versions import list_versions
from haizen.core.errors import SetupError

USUAL = """
# As Triton's examples write it.
name: "m"
platform: "onnxruntime_onnx"
max_batch_size : 8
input [ { name: "x", data_type: TYPE_FP32, format: FORMAT_NONE, dims: [ 2 ] } ]
output < name: 'y'; data_type: TYPE_FP32; dims: 2 >
instance_group [ { count: 2 kind: KIND_CPU } ]
dynamic_batching { preferred_batch_size: [ 4, 8 ] max_queue_delay_microseconds: 100 }
optimization { graph: { level: -1 } }
model_warmup [ { name: "zeros" inputs { key: "x" value: { zero_data: true dims: [ 2 ] } } } ]
parameters { key: "intra_op_thread_count" value: { string_value: "1" } }
model_transaction_policy { decoupled: false }
"""
RESHAPED = """
backend: "onnxruntime"
max_batch_size: 4
input { name: "x" data_type: TYPE_FP32 dims: [-1, 4] reshape { shape: [-1, 2, 2] } }
output [
  { name: "y" data_type: TYPE_FP32 dims: [-1, 4] reshape { shape: [-1, 2, 2] } },
  { name: "sum" data_type: TYPE_FP32 dims: 1 reshape { shape: [] } }
]
"""
UNBATCHED = 'max_batch_size: 0 input { name: "x" dims: [-1, 2] } output { name: "y" dims: [-1, 2] }'
TURNING = """(float[N, T, 2, 2] x) => (float[N, T, 2, 2] y, float[N] sum) {
    y = Transpose<perm = [0, 1, 3, 2]>(x)
    sum = ReduceSum<keepdims = 0>(y, axes)
}"""


def times(path, factor):
    graph = "(float[N, 2] x) => (float[N, 2] y) { y = Mul(x, factor) }"
    return save_graph(path, graph, factor=np.float32(factor))


def configured(folder, text):
    folder.mkdir(exist_ok=True)
    (folder / "config.pbtxt").write_text(text)
    return folder


@pytest.fixture(scope="module")
def server(tmp_path_factory, home):
    root = tmp_path_factory.mktemp("repository")
    save_graph(configured(root / "turn", RESHAPED) / "1/model.onnx", TURNING, axes=np.int64([1, 2, 3]))
    text = 'default_model_filename: "chosen.onnx" version_policy { specific { versions: [1, 2] } }'
    for number in (1, 2, 3):
        times(configured(root / "m", USUAL + text) / f"{number}/chosen.onnx", number)
        times(root / "m" / f"{number}/model.onnx", 100)
    times(configured(root / "whole", UNBATCHED) / "1/model.onnx", 1)
    with serve(
        root / "turn", root / "m", root / "whole", env={"HAIZEN_API_KEY": "manager-0123456789abcdef"}
    ) as running:
        running.root = root
        running.client.headers["Authorization"] = "Bearer manager-0123456789abcdef"
        yield running


def infer(server, model, shape, data):
    given = {"inputs": [{"name": "x", "datatype": "FP32", "shape": shape, "data": data}]}
    outputs = server.answer(json=given, path=f"/v2/models/{model}/infer")["outputs"]
    return {each["name"]: (each["shape"], each["data"]) for each in outputs}


def test_clients_see_the_dims_and_the_graph_sees_the_reshape(server):
    found = infer(server, "turn", [2, 1, 4], [1, 2, 3, 4, 5, 6, 7, 8])
    assert found == {"y": ([2, 1, 4], [1, 3, 2, 4, 5, 7, 6, 8]), "sum": ([2, 1], [10, 26])}
    assert server.get("/v2/models/turn").json()["inputs"][0]["shape"] == [-1, -1, 4]


def test_the_named_file_of_the_named_versions_answers(server):
    assert infer(server, "m", [1, 2], [1, 2])["y"][1] == [2, 4]
    assert infer(server, "m/versions/1", [1, 2], [1, 2])["y"][1] == [1, 2]
    assert server.get("/v2/models/m").json()["versions"] == ["1", "2"]


def test_classification_ranks_a_whole_output_if_it_is_no_batch(server):
    def best(model):
        given = {
            "inputs": [{"name": "x", "datatype": "FP32", "shape": [2, 2], "data": [1, 3, 4, 2]}],
            "outputs": [{"name": "y", "parameters": {"classification": 1}}],
        }
        (output,) = server.answer(json=given, path=f"/v2/models/{model}/infer")["outputs"]
        return output["shape"], output["data"]

    assert best("whole") == ([1], ["4.0:2"])
    assert best("m/versions/1") == ([2, 1], ["3.0:1", "4.0:0"])


def test_commands_read_the_config_too(server, tmp_path):
    np.save(tmp_path / "x.npy", np.float32([[[1, 2, 3, 4]]]))
    (answer,) = predictions(server.root / "turn", tmp_path / "x.npy")
    assert answer["outputs"] == {"y": [[[1, 3, 2, 4]]], "sum": [[10]]}
    doubler(configured(tmp_path / "m", RESHAPED) / "1/model.onnx")
    assert "reshapes 'x' to [-1, -1, 2, 2], and the graph's is [-1, 2]" in error_line(
        "compile", tmp_path / "m"
    )


def test_a_config_that_comes_with_a_load_is_read_in_the_same_way(server):
    def load(name, config, **files):
        parameters = {"config": json.dumps(config), **files}
        return server.post(json={"parameters": parameters}, path=f"/v2/repository/models/{name}/load")

    assert "sequence_batching is not supported" in plain_message_of(load("m", {"sequenceBatching": {}}), 400)
    assert "changes its version_policy" in plain_message_of(load("m", {"version_policy": {"all": {}}}), 400)
    graph = base64.b64encode((server.root / "m/2/chosen.onnx").read_bytes()).decode()
    flat = {"name": "x", "dims": ["2"], "reshape": {"shape": ["1", "2"]}, "is_shape_tensor": False}
    config = {"input": [flat], "batch_input": [], "parameters": {"execution_mode": {"string_value": "0"}}}
    assert load("sent", config, **{"file:1/model.onnx": graph}).status_code == 200
    assert infer(server, "sent", [2], [1, 2]) == {"y": ([1, 2], [2, 4])}


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ('backend: "python"', "the backend 'python' is not supported"),
        ('platform: "ensemble" ensemble_scheduling { step [] }', "ensemble_scheduling is not supported"),
        ("sequence_batching { }", "sequence_batching is not supported"),
        ('output { name: "y" label_filename: "labels.txt" }', "output 'y': label_filename is not supported"),
        ('input { name: "x" allow_ragged_batch: true }', "allow_ragged_batch is not supported"),
        ("batch_input [ { kind: BATCH_ELEMENT_COUNT } ]", "batch_input is not supported"),
        ("model_transaction_policy { decoupled: True }", "decoupled is not supported"),
        ('parameters { key: "TF_SIGNATURE_DEF" value { string_value: "b" } }', "'TF_SIGNATURE_DEF' is not"),
        ("max_batchsize: 4", "max_batchsize is not supported"),
        (
            'input { name: "x" dims: 3 reshape { shape: [1, 2] } }',
            r"dims \[3\] cannot be reshaped to \[1, 2\]",
        ),
        ("version_policy { specific { versions: 7 } }", r"none of the versions \[7\]"),
        ('default_model_filename: "../../other.onnx"', "must be a name inside a version's folder"),
        ('name: "m"\ninput [ { name: "x" ', "2:.* Expected"),
        ("a {" * 5000, "recursion"),
    ],
    ids=lambda each: each[:24],
)
def test_what_is_not_honoured_is_refused_by_name(tmp_path, text, says):
    doubler(configured(tmp_path, text) / "1/model.onnx")
    with pytest.raises(SetupError, match=says) as refusal:
        list_versions(str(tmp_path))
    assert "config.pbtxt" in str(refusal.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_from_windows_is_read_alike(tmp_path, encoding):
    for number in (1, 2):
        doubler(tmp_path / f"{number}/model.onnx")
    text = USUAL + "version_policy: { latest: { num_versions: 2 } }\n"
    (tmp_path / "config.pbtxt").write_text(text, encoding, newline="\r\n")
    assert [each.latest for each in list_versions(str(tmp_path)).values()] == [2, 2]
