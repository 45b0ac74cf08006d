"""A classifier whose graph ends in its own activation serves its own probabilities."""

import json
import zipfile

import numpy as np
import onnx
import onnxruntime
import pytest
from detectors import spotter
from models import save_graph, tiny_text_classifier
from onnx import helper
from PIL import Image
from support import FILES

import haizen
from haizen.core.errors import SetupError
from haizen.core.predictor import Signature
from haizen.core.tensors import TensorSpec
from haizen.tasks.common.classes.activation import fitted_to_the_graph
from haizen.tasks.common.classes.classifier import Classifier
from haizen.tasks.common.classes.config import Classes

LOGITS = np.array([[4.0, -1.1, -6.0], [0.2, 0.1, 0.7]], np.float32)
SOFTMAX, SIGMOID = np.exp(LOGITS[0]) / np.exp(LOGITS[0]).sum(), 1 / (1 + np.exp(-LOGITS[0]))
NUMBERS = {"one": 1, "half": 0.5, "hundred": 100}


def served_scores(tmp_path, body, activation, rows=LOGITS):
    constants = {name: np.array(value, np.float32) for name, value in NUMBERS.items()}
    text = f"(float[1, 3] x) => (float[1, 3] y) {{ {body} }}"
    path = save_graph(tmp_path / "m.onnx", text, axes=np.array([1]), shape=np.array([1, 3]), **constants)
    session = onnxruntime.InferenceSession(path)
    answers = [{"logits": session.run(None, {"x": row[None]})[0][0]} for row in rows]
    classes = fitted_to_the_graph(Classes((), activation), onnx.load(path), answers)
    graph = Signature("graph", "tensors", "tensors", (), (TensorSpec("y", "float32", (1, 3)),))
    answer = Classifier(classes, graph).present(answers[0], {}, None)
    return [each["score"] for each in sorted(answer, key=lambda each: each["index"])]


@pytest.mark.parametrize("configured", ["softmax", "sigmoid"])
@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y = Softmax(x)", SOFTMAX),
        ("y = LogSoftmax(x)", SOFTMAX),
        ("p = Softmax(x) y = Log(p)", SOFTMAX),
        ("l = LogSoftmax(x) y = Exp(l)", SOFTMAX),
        ("e = Exp(x) s = ReduceSum(e, axes) y = Div(e, s)", SOFTMAX),
        ("s = ReduceLogSumExp<axes = [1]>(x) l = Sub(x, s) y = Exp(l)", SOFTMAX),
        ("p = Softmax(x) y = Mul(p, hundred)", 100 * SOFTMAX),
        ("y = Sigmoid(x)", SIGMOID),
        (
            "p = Sigmoid(x) d = Cast<to = 11>(p) f = Flatten(d) r = Reshape(f, shape) y = Cast<to = 1>(r)",
            SIGMOID,
        ),
        ("n = Neg(x) e = Exp(n) s = Add(one, e) y = Reciprocal(s)", SIGMOID),
        ("n = Neg(x) e = Exp(n) s = Add(one, e) y = Div(one, s)", SIGMOID),
        ("e = Exp(x) s = Add(e, one) y = Div(e, s)", SIGMOID),
        ("h = Mul(x, half) t = Tanh(h) s = Add(t, one) y = Mul(s, half)", SIGMOID),
        ("a = Sigmoid(x) b = Sigmoid(x) s = Add(a, b) y = Mul(half, s)", SIGMOID),
        ("p = Sigmoid(x) y = Log(p)", np.log(SIGMOID)),
    ],
)
def test_an_activation_is_applied_once(tmp_path, body, expected, configured):
    assert served_scores(tmp_path, body, configured) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("body", "logits"),
    [
        ("y = Identity(x)", LOGITS[1]),
        ("s = Sigmoid(x) y = Mul(x, s)", LOGITS[1] / (1 + np.exp(-LOGITS[1]))),
        ("y = Tanh(x)", np.tanh(LOGITS[1])),
    ],
)
def test_logits_that_happen_to_lie_between_0_and_1_are_still_logits(tmp_path, body, logits):
    found = served_scores(tmp_path, body, "softmax", rows=[LOGITS[1], LOGITS[1] / 2])
    assert found == pytest.approx(np.exp(logits) / np.exp(logits).sum(), rel=1e-3)


def test_a_sigmoid_that_onnx_runtime_has_fused_is_found(tmp_path):
    text = "(float[1, 3] x) => (float[3, 1] y) { l = Gemm(x, weights) p = Sigmoid(l) y = Transpose(p) }"
    path = save_graph(tmp_path / "m.onnx", text, weights=np.eye(3, dtype="f"))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(path, options)
    fused = onnx.load(tmp_path / "fused.onnx")
    assert "Sigmoid" not in [node.op_type for node in fused.graph.node]
    assert fitted_to_the_graph(Classes((), "sigmoid"), fused, []).activation == "none"


def test_a_text_classifier_that_ends_in_a_sigmoid(tmp_path):
    folder = tiny_text_classifier(tmp_path)
    model = onnx.load(folder / "model.onnx")
    model.graph.node[-1].output[0] = "raw"
    model.graph.node.append(helper.make_node("Sigmoid", ["raw"], ["logits"]))
    onnx.save(model, folder / "model.onnx")
    answer = haizen.load(folder)("good good good")
    assert [(each["label"], each["score"]) for each in answer] == [
        ("glad", pytest.approx(1 / (1 + np.exp(-3)))),
        ("sad", pytest.approx(0.5)),
    ]


def test_a_bundle_that_was_written_with_two_softmaxes_answers_with_one():
    """haizen 0.1.0 wrote it, and answered 0.571. Its graph is the softmax of 5 times each channel's mean."""
    bundle = FILES / "bundles/softmax_twice.haizen"
    with zipfile.ZipFile(bundle) as files:
        assert json.loads(files.read("manifest.json"))["model"]["task"]["classes"]["activation"] == "softmax"
    best = haizen.load(bundle)(Image.new("RGB", (20, 20), "red"))[0]
    assert (best["label"], best["score"]) == ("red", pytest.approx(np.exp(5) / (np.exp(5) + 2)))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"layout": "yolov8", "activation": "sigmoid"}, "already lie in 0 to 1; set `activation: none`"),
        ({"layout": "ssd"}, "nothing shows whether the first of the 4 classes is the background"),
    ],
)
def test_a_detectors_scores_are_not_misread(tmp_path, settings, cause):
    with pytest.raises(SetupError, match=cause):
        haizen.load(
            spotter(tmp_path / "m.onnx", settings["layout"]),
            detection=settings | {"resize": "stretch", "mean": 0, "std": 255},
        )
