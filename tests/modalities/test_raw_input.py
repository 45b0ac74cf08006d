"""A photo or a text that is sent to a bare graph is told which flags make the graph a task."""

import base64
from types import SimpleNamespace

import pytest
from every_protocol import PROTOCOLS, Case
from models import doubler, save_graph
from pictures import picture, saved
from support import message_of, serve

import haizen
from haizen.core.bare_graph import how_to_give_a_task
from haizen.core.errors import HaizenError, SetupError
from haizen.core.predictor import Call, Description, Signature
from haizen.core.tensors import TensorSpec
from haizen.runtime.pipelines import predictor as pipelines
from haizen.runtime.pipelines.runners import Fused

PHOTO = saved(picture())
PHOTO_FLAGS = "--task classify-image --labels labels.txt --preprocess imagenet"
TEXT_FLAGS = "--task embed --pooling mean"
PIXELS = "(float[N, 3, 8, 8] x) => (float[N, 3] y) { y = ReduceMean<axes = [2, 3], keepdims = 0>(x) }"
TOKENS = """(int64[N, T] input_ids, int64[N, T] attention_mask) => (float[N, T, 1] states) {
    axis = Constant<value = int64[1] {2}>() kept = Mul(input_ids, attention_mask)
    wide = Unsqueeze(kept, axis) states = Cast<to = 1>(wide)
}"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bare")
    graphs = save_graph(folder / "pixels.onnx", PIXELS), save_graph(folder / "tokens.onnx", TOKENS)
    with serve(*graphs, doubler(folder / "double.onnx"), grpc=True) as running:
        yield running


@pytest.mark.parametrize(
    ("name", "flags", "other", "sent"),
    [("pixels", PHOTO_FLAGS, TEXT_FLAGS, PHOTO), ("tokens", TEXT_FLAGS, PHOTO_FLAGS, "What a day")],
    ids=["photo", "text"],
)
def test_every_route_names_the_flags_that_suit_the_graph(server, name, flags, other, sent):
    is_photo = isinstance(sent, bytes)
    value = {"b64": base64.b64encode(sent).decode()} if is_photo else sent
    headers = {"content-type": "image/jpeg" if is_photo else "text/plain"}
    replies = []
    for path in (f"/predict/{name}", f"/predictions/{name}", f"/endpoints/{name}/invocations"):
        replies += [server.post(sent, path, headers=headers), server.post(sent, path)]
        replies += [server.post(path=path, json={"instances": [value]})]
    replies += [server.post(path=f"/predict/{name}", files={"file": ("sent", sent)})]
    replies += [server.post(path=f"/predict/{name}", json={"text": value})]
    for body in ({"instances": [value]}, {"inputs": [value]}, {"inputs": {"input_ids": [value]}}):
        replies += [server.post(path=f"/v1/models/{name}:predict", json=body)]
    for reply in replies:
        assert reply.status_code in (400, 415, 424), (reply.url, reply.text)
        assert flags in reply.text and other not in reply.text, (reply.url, reply.text)
    for protocol in ("open inference http", "open inference grpc"):
        for input_name in ("x", "text"):
            with pytest.raises(Exception, match=flags):
                PROTOCOLS[protocol](SimpleNamespace(server=server), name, Case(input_name, [sent], "", None))


def test_a_graph_that_shows_nothing_names_both_and_wrong_numbers_get_no_advice(server):
    told = message_of(server.post(PHOTO, "/predict/double"), 415)
    assert PHOTO_FLAGS in told and TEXT_FLAGS in told and "model.py" in told
    for numbers in ([[1, 2, 3]], [[1, "a"]], {"z": [[1, 2]]}):
        assert "--task" not in message_of(server.post(path="/predict/double", json=numbers), 400)


@pytest.mark.parametrize(
    ("given", "outputs", "words"),
    [
        ("x", {"y": (None, 3, None, None)}, "--task image-to-image"),
        ("x", {"y": (None, 21, 8, 8)}, "with --task segment"),
        ("x", {"y": (1, 84, 8400)}, "--task detect"),
        ("x", {"states": (None, 5, 4), "pooler_output": (None, 4)}, "with --task embed-image"),
        ("input_ids", {"logits": (None, 2)}, "--task classify-text"),
        ("input_ids", {"logits": (None, None, 9)}, "--task tag-text"),
        ("input_ids", {"start_logits": (None, None), "end_logits": (None, None)}, "--task answer"),
    ],
)
def test_the_outputs_choose_the_task(given, outputs, words):
    inputs = (TensorSpec(given, "float32", (None, 3, 8, 8) if given == "x" else (None, None)),)
    specs = tuple(TensorSpec(name, "float32", shape) for name, shape in outputs.items())
    assert words in how_to_give_a_task(Signature("graph", "tensors", "tensors", inputs, specs))


def bare(*names):
    """Returns a predictor that describes a graph. No input here gets as far as running it."""
    shape, dtype = ((None, None), "int64") if "input_ids" in names else ((None, 3, 8, 8), "float32")
    inputs = tuple(TensorSpec(name, dtype, shape) for name in names)
    outputs = (TensorSpec("y", "float32", (None, None, 1) if "input_ids" in names else (None, 3)),)
    return SimpleNamespace(
        description=Description((Signature("graph", "tensors", "tensors", inputs, outputs),))
    )


def test_a_loaded_model_names_the_flags(tmp_path):
    pixels, tokens = haizen.Model(bare("x")), haizen.Model(bare("input_ids", "attention_mask"))
    (file := tmp_path / "photo.jpg").write_bytes(PHOTO)
    for photo in (PHOTO, picture(), file):
        with pytest.raises(haizen.BadInput, match=f"{PHOTO_FLAGS}.* as keywords"):
            pixels(photo)
    with pytest.raises(haizen.BadInput, match=TEXT_FLAGS):
        tokens.batch(["What a day", "Indeed"])
    with pytest.raises(haizen.BadInput, match=r"expected \[\?, 3, 8, 8\]$"):
        pixels([[1.0]])


def test_a_pipelines_step_names_the_flags(monkeypatch):
    def pipeline(kind, graph):
        monkeypatch.setattr(pipelines, "_runner", lambda node, *_: Fused(node, graph, 1))
        nodes = [{"name": "a", "step": {"source": "m.onnx", "inputs": "input"}}]
        plan = {"origin": "p.yaml", "inputs": {"input": {"type": kind}}, "nodes": nodes, "outputs": "a"}
        return pipelines.PipelinePredictor("p", plan, {}, "")

    for kind, names, flags in (("image", ["x"], PHOTO_FLAGS), ("text", ["input_ids", "mask"], TEXT_FLAGS)):
        with pytest.raises(SetupError, match=f"step 'a': .*{flags}.* as keys"):
            pipeline(kind, bare(*names))
    for names, sent, flags in (
        (["x"], PHOTO, PHOTO_FLAGS),
        (["input_ids"], "What a day", TEXT_FLAGS),
        (["input_ids", "mask"], "What a day", TEXT_FLAGS),
    ):
        untyped = pipeline("any", bare(*names))
        with pytest.raises(HaizenError, match=f"{flags}.* as keys"):
            untyped.predict([Call(untyped.description.signatures[0], [{"input": sent}], {})], alone=True)
