"""Bare tensors, for any graph."""

import io
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from models import doubler, save_graph
from support import SHARED, message_of, need, serve

GRAPHS = {
    "two": """(float[N] a, int64[N] b) => (float[N] half, int64[N] same) {
        half = Div(a, two)
        same = Identity(b)
    }""",
    "lookup": "(int64[N, 3] ids) => (float[N, 3] y) { y = Gather(table, ids) }",
    "across": "(float[N, 2] x) => (float[N, 2] y) { y = Softmax<axis = 0>(x) }",
    "fixed": "(float[1, 2] x) => (float[1, 2] y) { y = Neg(x) }",
    "total": "(float[N, 2] x) => (float y) { y = ReduceSum<keepdims = 0>(x) }",
    "words": "(string[N] x) => (string[N] y) { y = Identity(x) }",
    "precise": "(double[N] x) => (double[N] y) { y = Add(x, x) }",
    "small": "(uint8[N] x, bool[N] keep) => (uint8[N] y, bool[N] drop) { y = Identity(x) drop = Not(keep) }",
}
WEIGHTS = {"two": {"two": np.array(2, np.float32)}, "lookup": {"table": np.arange(10, 20, dtype=np.float32)}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("graphs")
    paths = [
        save_graph(folder / f"{name}.onnx", text, **WEIGHTS.get(name, {})) for name, text in GRAPHS.items()
    ]
    with serve(f"double={doubler(folder / 'x.onnx')}", *paths) as running:
        yield running


def npy(array, save=np.save, **named):
    stream = io.BytesIO()
    save(stream, *([] if array is None else [array]), **named)
    return stream.getvalue()


@pytest.mark.parametrize(
    ("name", "sent", "expected"),
    [
        ("double", {"inputs": {"x": [[1, 2]]}}, {"outputs": {"y": [[2, 4]]}}),
        ("double", {"inputs": [[1, 2]]}, {"outputs": {"y": [[2, 4]]}}),
        ("double", {"x": [[1, 2], [3, 4]]}, {"outputs": {"y": [[2, 4], [6, 8]]}}),
        ("double", [[1, 2]], {"outputs": {"y": [[2, 4]]}}),
        ("double", {"instances": [[1, 2], {"x": [3, 4]}]}, {"predictions": [[2, 4], [6, 8]]}),
        ("double", [["NaN", "-Infinity"]], {"outputs": {"y": [["NaN", "-Infinity"]]}}),
        (
            "two",
            {"instances": [{"a": 1, "b": 2**62 + 1}]},
            {"predictions": [{"half": 0.5, "same": 2**62 + 1}]},
        ),
        ("fixed", {"instances": [[1, 2], [3, 4]]}, {"predictions": [[-1, -2], [-3, -4]]}),
        ("total", [[1, 2], [3, 4]], {"outputs": {"y": 10}}),
        ("words", ["é", "<猫>"], {"outputs": {"y": ["é", "<猫>"]}}),
        ("precise", [0.1], {"outputs": {"y": [0.2]}}),
        ("small", {"x": [255], "keep": [True]}, {"outputs": {"y": [255], "drop": [False]}}),
    ],
)
def test_json(server, name, sent, expected):
    assert server.answer(json=sent, path=f"/predict/{name}") == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(server, encoding):
    body = '\r\n{"inputs":\r\n [[1, 2]]}\r\n'.encode(encoding)
    assert server.answer(body, "/predict/double") == {"outputs": {"y": [[2, 4]]}}


def test_numpy_files(server):
    x = np.asfortranarray([[1, 2], [3, 4]], ">f8")
    assert server.answer(npy(x), "/predict/double") == {"outputs": {"y": [[2, 4], [6, 8]]}}
    response = server.post(
        npy(None, np.savez_compressed, a=[3.0], b=[7]),
        "/predict/two",
        headers={"Accept": "application/x-npz"},
    )
    outputs = np.load(io.BytesIO(response.content))
    assert (outputs["half"].tolist(), outputs["half"].dtype, outputs["same"].tolist()) == (
        [1.5],
        "float32",
        [7],
    )
    form = server.answer(path="/predict/two", files={"a": npy(np.ones(1)), "b": b"[5]"})
    assert form == {"outputs": {"half": [0.5], "same": [5]}}


@pytest.mark.parametrize(
    ("name", "sent", "cause"),
    [
        ("double", [[1, 2, 3]], "has shape [1, 3]; expected [?, 2]"),
        ("double", [[1, 2], [3]], "unequal length"),
        ("double", [[1, "2"]], "takes numbers"),
        ("double", [[1, None]], "takes numbers"),
        ("double", [[1, 1e300]], "too large for float32"),
        ("double", {"z": [[1, 2]]}, "no input 'z'; the model takes 'x' (float32 [?, 2])"),
        ("two", {"a": [1]}, "'b' is missing"),
        ("two", [1], "give each by name"),
        ("two", {"a": [1], "b": [1.5]}, "whole numbers"),
        ("small", {"x": [256], "keep": [1]}, "from 0 to 255"),
        ("words", [1], "takes strings"),
        ("lookup", [[1, 2, 10]], "refused this input"),
        ("total", {"instances": [[1, 2], [3, 4]]}, "not one row for each"),
        ("double", npy(np.array([{}], object)), "pickled"),
        ("double", npy(np.ones((1, 2)))[:-1], "needs 16 bytes; 15 arrived"),
        ("two", npy(None, np.savez, a=[1.0], b=[0.5]), "a fraction"),
    ],
)
def test_what_cannot_be_converted_exactly_is_refused(server, name, sent, cause):
    body = sent if isinstance(sent, bytes) else json.dumps(sent)
    assert cause in message_of(server.post(body, f"/predict/{name}"), 400)


def test_with_several_models_one_must_be_named(server):
    assert "double, two" in message_of(server.post(json=[[1, 2]]), 404)


def test_each_caller_gets_its_own_answer_or_its_own_error(server):
    sent = [[[n % 10, (n // 10) % 10, 99 if n % 7 == 0 else 0]] * (1 + n % 3) for n in range(400)]
    with ThreadPoolExecutor(64) as pool:
        responses = pool.map(lambda ids: server.post(json=ids, path="/predict/lookup"), sent)
        for ids, response in zip(sent, responses, strict=True):
            if ids[0][2] == 99:
                assert response.status_code == 400
            else:
                assert response.json() == {"outputs": {"y": (np.array(ids) + 10).tolist()}}


def test_a_graph_whose_rows_affect_each_other_is_never_batched(server):
    with ThreadPoolExecutor(64) as pool:
        answers = list(pool.map(lambda n: server.answer(json=[[n, 0]], path="/predict/across"), range(300)))
    assert answers == [{"outputs": {"y": [[1, 1]]}}] * 300
    assert server.metric("haizen_batch_size_count", endpoint="across") == 300


def test_an_old_graph_that_lists_its_weights_as_inputs():
    import onnxruntime

    path = SHARED / "data" / "faces" / "version-RFB-320.onnx"
    need(path.exists(), "../shared/data/faces is not here")
    pixels = np.random.default_rng(0).uniform(-1, 1, (1, 3, 240, 320)).astype(np.float32)
    expected = onnxruntime.InferenceSession(path).run(["scores", "boxes"], {"input": pixels})
    with serve(path) as faces:
        outputs = faces.answer(npy(pixels))["outputs"]
    np.testing.assert_allclose(outputs["scores"], expected[0], atol=1e-4)
    np.testing.assert_allclose(outputs["boxes"], expected[1], atol=1e-4)
