"""An engine that narrows a type, or forgives a bad index, gives way to one that does not."""

import numpy as np
import pytest
from bundle_files import with_the_build
from models import WORDS, save_graph, tiny_text_classifier
from support import compile_report, need
from tokenizers import Tokenizer

import haizen
from haizen.core.errors import ModelError
from haizen.core.predictor import Signature
from haizen.core.tensors import TensorSpec
from haizen.runtime.bundles.loading import with_its_spares
from haizen.runtime.bundles.manifest import Build, Layout, Model
from haizen.runtime.engines.base import Unsuited, installed_engines
from haizen.tasks.tensors.config import TensorsConfig
from haizen.tasks.tensors.task import bare_task

CONSTANTS = {
    "epoch": np.int64(1_700_000_000_000),
    "million": np.int64(1_000_000),
    "three": np.int64(3),
    "zero": np.int64(0),
    "seven": np.float32(7),
    "any": np.array([-1]),
    "pairs": np.array([-1, 2]),
    "five": np.array([5]),
    "epochs": np.array([1_700_000_000_000, 1]),
    "w": np.ones((8, 8), np.float32),
    "kernel": np.ones((1, 1, 3), np.float32),
    "line": np.array([1, 1, -1]),
    "row": np.array([1, -1]),
    "table": np.arange(10, 20, dtype=np.float32),
}


@pytest.fixture(autouse=True)
def with_openvino():
    need("openvino" in installed_engines(), "OpenVINO is not installed")


def on_openvino(folder, kind, steps, result):
    graph = save_graph(folder / "m.onnx", f"({kind}[N] x) => ({result}[?] y) {{ {steps} }}", **CONSTANTS)
    signature = Signature("graph", "tensors", "tensors", outputs=(TensorSpec("y", "float32", None),))
    model, build = (
        Model("m", TensorsConfig(), signature, graph.name),
        Build("openvino", "float32", graph.name),
    )
    return with_its_spares(folder, model, build, Layout(), 1, bare_task(signature))


@pytest.mark.parametrize(
    ("kind", "steps", "result", "ordinary", "extreme", "expected"),
    [
        ("int64", "y = Sub(x, three)", "int64", [5], [1_700_000_000_123], [1_700_000_000_120]),
        ("int64", "y = Mul(x, million)", "int64", [5], [5000], [5_000_000_000]),
        ("int32", "y = Equal(x, x)", "bool", [5], [2**24 + 1], [True]),
        ("int64", "y = ReduceSum(x)", "int64", [5], [2**22] * 1024, [2**32]),
        ("int64", "y = CumSum(x, zero)", "int64", [5], [2**22] * 1024, list(range(2**22, 2**32 + 1, 2**22))),
        ("int64", "y = Div(x, three)", "int64", [7], [-7], [-2]),
        ("int64", "y = Cast<to = 2>(x)", "uint8", [7], [257], [1]),
        ("uint8", "y = Add(x, x)", "uint8", [7], [200], [144]),
        ("float", "y = Cast<to = 7>(x)", "int64", [7], [2**40], [2**40]),
        ("int64", "y = Gather(table, x)", "float", [9], [-1], [19]),
        ("int64", "y = Gather(table, x)", "float", [9], [10], None),
        ("int64", "at = Add(x, three) y = Gather(table, at)", "float", [6], [7], None),
        ("int64", "y = GatherElements(table, x)", "float", [9], [10], None),
        ("float", "at = Cast<to = 7>(x) y = Gather(table, at)", "float", [9], [10], None),
        ("float", "n = Size(x) one = Div(three, three) at = Range(zero, n, one) y = Gather(table, at)",
         "float", [0] * 10, [0] * 11, None),
        ("float", "at = Reshape(three, any) y = Gather(x, at)", "float", [1] * 4, [1] * 3, None),
        ("int8", "y = Abs(x)", "int8", [-7], [-128], [-128]),
        ("float", "y = Mod<fmod = 1>(x, seven)", "float", [9], [1.7e9], [6]),
        ("float", "size = Shape(x) y = Mul(size, million)", "int64", [0], [0] * 5000, [5_000_000_000]),
        ("float", "size = Shape(x) less = Sub(size, three) y = Div(less, three)", "int64", [0] * 9, [0], [0]),
        ("double", "y = Cast<to = 1>(x)", "float", [1], [1e300], [np.inf]),
    ],
    ids=range(21),
)  # fmt: skip
def test_only_requests_that_openvino_would_get_wrong_go_to_the_reference(
    tmp_path, kind, steps, result, ordinary, extreme, expected
):
    build, dtype = (
        on_openvino(tmp_path, kind, steps, result),
        {"float": "float32", "double": "float64"}.get(kind, kind),
    )
    assert build.runner.run({"x": np.array(ordinary, dtype)})["y"].size
    with pytest.raises(Unsuited):
        build.runner.run(feeds := {"x": np.array(extreme, dtype)})
    if expected is None:
        with pytest.raises(Exception, match=r"out of|Out of"):
            build.run([feeds])
    else:
        assert build.run([feeds])[0]["y"].tolist() == expected


@pytest.mark.parametrize(
    ("kind", "steps", "cause"),
    [
        ("double", "gap = Sub(x, x) y = Cast<to = 1>(gap)", "float64 as float32"),
        (
            "float",
            "wide = Cast<to = 11>(x) gap = Mul(wide, wide) y = Cast<to = 1>(gap)",
            "float64 as float32",
        ),
        ("int64", "late = Greater(x, epoch) y = Cast<to = 1>(late)", "one of 1.7e\\+12"),
        ("int64", "first = Gather(epochs, zero) m = Max(x, first) y = Cast<to = 1>(m)", "one of 1.7e\\+12"),
        ("uint8", "q = Div(x, x) y = Cast<to = 1>(q)", "Divide of integers"),
        ("int64", "power = Pow(x, three) y = Cast<to = 1>(power)", "Power of integers"),
    ],
)
def test_openvino_refuses_a_graph_that_it_cannot_keep_exact(tmp_path, kind, steps, cause):
    with pytest.raises(Unsuited, match=cause):
        on_openvino(tmp_path, kind, steps, "float").runner.session(None, alone=True)


@pytest.mark.parametrize(("threads", "streams"), [(1, 1), (2, 1), (1, 2)])
@pytest.mark.parametrize(
    ("steps", "bad"),
    [
        ("y = Reshape(x, pairs)", 3),
        ("y, at = TopK(x, five)", 3),
        ("h = Reshape(x, row) y = MatMul(h, w)", 9),
        ('h = Reshape(x, row) y = Einsum<equation = "ab,bc->ac">(h, w)', 9),
        ("h = Reshape(x, line) y = Conv(h, kernel)", 2),
    ],
)
def test_a_size_that_the_graph_refuses_gets_no_answer_after_one_that_it_took(
    tmp_path, steps, bad, threads, streams
):
    graph = save_graph(tmp_path / "m.onnx", f"(float[N] x) => (float[] y) {{ {steps} }}", **CONSTANTS)
    engine = installed_engines()["openvino"]
    session = engine.load(graph, "float32", threads=threads, streams=streams, shapes=None)
    assert session.run({"x": np.ones(8, np.float32)})["y"].all()
    with pytest.raises((Unsuited, RuntimeError)):
        session.run({"x": np.ones(bad, np.float32)})


@pytest.mark.parametrize(
    ("kind", "steps", "result", "x", "expected"),
    [
        ("float", "best, y = TopK(x, five)", "int64", [0] * 30 + [1, 2], [31, 30, 0, 1, 2]),
        ("int64", "y = Clip(x, zero)", "int64", [-1, 4], [0, 4]),
        ("float", "y = Gather(x, any)", "float", [1, 2], [2]),
    ],
)
def test_openvino_itself_answers_these(tmp_path, kind, steps, result, x, expected):
    feeds = {"x": np.array(x, np.float32 if kind == "float" else kind)}
    assert on_openvino(tmp_path, kind, steps, result).runner.run(feeds)["y"].tolist() == expected


def test_a_nan_that_arises_inside_is_not_made_zero(tmp_path):
    build = on_openvino(tmp_path, "float", "h = Log(x) y = Relu(h)", "float")
    assert np.isnan(build.run([{"x": np.float32([-1])}])[0]["y"]).all()


def test_epoch_seconds_keep_their_difference(tmp_path):
    text = """(double[N, 1] start, double[N, 1] end) => (float[N, 1] y) {
        gap = Sub(end, start) narrow = Cast<to = 1>(gap) y = Sigmoid(narrow)
    }"""
    candidates, _ = compile_report(model := save_graph(tmp_path / "m.onnx", text), cwd=tmp_path)
    openvino = candidates["openvino float32"]
    assert (openvino["outcome"], openvino["reason"]) == ("failed", "it computes float64 as float32")
    assert openvino["is_harmless"]
    answer = haizen.load(model)({"start": [[1_700_000_003.0]], "end": [[1_700_000_000.0]]})
    assert answer["y"].item() == pytest.approx(1 / (1 + np.exp(3)))


def test_a_token_beyond_the_embeddings_gets_no_label_from_any_build(tmp_path):
    folder = tiny_text_classifier(tmp_path / "m")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(["novel"])
    tokenizer.save(str(folder / "tokenizer.json"))
    assert tokenizer.token_to_id("novel") == len(WORDS)
    candidates, _ = compile_report(folder, "-o", tmp_path / "m.haizen")
    assert all(each["outcome"] in ("chosen", "passed") for each in candidates.values())
    for name in candidates:
        model = haizen.load(with_the_build(tmp_path / "m.haizen", name))
        assert (model.build, model("good film")[0]["label"]) == (name, "glad")
        with pytest.raises(ModelError, match=r"instance 1: .* has no embedding"):
            model.batch(["good", "a good novel"])
