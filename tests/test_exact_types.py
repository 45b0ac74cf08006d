"""An engine that narrows a type, or forgives a bad index, gives way to one that does not."""

import numpy as np
import pytest
from bundle_files import with_the_build
from models import WORDS, save_graph, tiny_text_classifier
from support import compile_report, need
from tokenizers import Tokenizer

import haizen
from haizen.bundles.loading import with_its_spares
from haizen.bundles.manifest import Build, Layout, Model
from haizen.core.errors import ModelError
from haizen.core.predictor import Signature
from haizen.core.tensors import TensorSpec
from haizen.engines.base import Unsuited, installed_engines
from haizen.tasks.config import TensorsConfig
from haizen.tasks.tensors import BareTensors

CONSTANTS = {
    "epoch": np.int64(1_700_000_000_000),
    "million": np.int64(1_000_000),
    "three": np.int64(3),
    "zero": np.int64(0),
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
    return with_its_spares(folder, model, build, Layout(), 1, BareTensors(signature))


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
    ],
    ids=range(15),
)  # fmt: skip
def test_only_requests_that_openvino_would_get_wrong_go_to_the_reference(
    tmp_path, kind, steps, result, ordinary, extreme, expected
):
    build, dtype = on_openvino(tmp_path, kind, steps, result), {"float": "float32"}.get(kind, kind)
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
        ("int64", "power = Pow(x, three) y = Cast<to = 1>(power)", "Power of integers"),
    ],
)
def test_openvino_refuses_a_graph_that_it_cannot_keep_exact(tmp_path, kind, steps, cause):
    with pytest.raises(Unsuited, match=cause):
        on_openvino(tmp_path, kind, steps, "float").runner.session(None, alone=True)


def test_epoch_seconds_keep_their_difference(tmp_path):
    text = """(double[N, 1] start, double[N, 1] end) => (float[N, 1] y) {
        gap = Sub(end, start) narrow = Cast<to = 1>(gap) y = Sigmoid(narrow)
    }"""
    candidates, _ = compile_report(model := save_graph(tmp_path / "m.onnx", text), cwd=tmp_path)
    openvino = candidates["openvino float32"]
    assert (openvino["outcome"], openvino["reason"]) == ("failed", "it computes float64 as float32")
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
