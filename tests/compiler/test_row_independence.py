"""Requests share a run only where the graph's structure keeps their rows apart."""

import contextlib
import json
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from bundle_files import rewritten
from models import save_graph
from msgspec.structs import replace
from support import compile_report, library, serve

import haizen
from haizen.compiler.independence.onnx_graph import OnnxGraph
from haizen.compiler.independence.rules import MayMixRows, check_rows_stay_apart
from haizen.runtime.bundles.loading import LoadedBuild
from haizen.runtime.bundles.manifest import Layout, read_manifest
from haizen.tasks.tensors.task import bare_task

CONSTANTS = {
    "w": np.eye(4, dtype=np.float32),
    "kernel": np.ones((1, 1, 3), np.float32),
    "hundred": np.float32(100),
    "start": np.int64(0),
    "step": np.int64(1),
    "two": np.int64(2),
    "zero": np.array([0]),
    "one": np.array([1]),
    "minus": np.array([-1]),
    "far": np.array([-999]),
    "pairs": np.array([-1, 2]),
    "fours": np.array([-1, 4]),
    "two_rows": np.array([2, -1]),
    "shift": np.array([1, 0, -1, 0]),
    "sideways": np.array([0, 1, 0, -1]),
}
SCALED_IF_LARGE = """m = ReduceMax<keepdims = 0>(x) big = Greater(m, hundred) shrunk = Div(x, hundred)
    y = Where(big, shrunk, x)"""
POSITIONS = "size = Shape(x) n = Gather(size, start) rows = Range(start, n, step)"


def graph_of(path, steps, opset=17):
    text = f"(float[N, 4] x) => (float[N, ?] y) {{ {steps} }}"
    return save_graph(path, text, f'"" : {opset}', **CONSTANTS)


def check(path, steps, opset=17):
    check_rows_stay_apart(OnnxGraph(graph_of(path / "m.onnx", steps, opset)), [{"x": np.ones((1, 4), "f4")}])


@pytest.mark.parametrize(
    "steps",
    [
        "h = MatMul(x, w) y = Softmax(h)",
        "m = ReduceMax<axes = [1]>(x) y = Div(x, m)",
        "t = Transpose(x) h = MatMul(w, t) y = Transpose(h)",
        "halves = Reshape(x, pairs) h = Softmax(halves) y = Reshape(h, fours)",
        "t = Transpose(x) flat = Reshape(t, minus) h = Relu(flat) size = Shape(t) u = Reshape(h, size)"
        " y = Transpose(u)",
        "size = Shape(x) ones = ConstantOfShape(size) y = Concat<axis = 1>(ones, x)",
        "y = Slice(x, minus, far, one, minus)",
        "y = Pad(x, sideways)",
        "y = CumSum(x, step)",
        "line = Unsqueeze(x, one) h = Conv(line, kernel) y = Flatten(h)",
        'y = Einsum<equation = "na,nb->na">(x, x)',
        f"{POSITIONS} y = Gather(x, rows)",
    ],
)
def test_operators_that_keep_rows_apart(tmp_path, steps):
    check(tmp_path, steps)


@pytest.mark.parametrize(
    ("steps", "blamed"),
    [
        (SCALED_IF_LARGE, "ReduceMax"),
        ("y = Softmax<axis = 0>(x)", "Softmax"),
        ("t = Transpose(x) h = Softmax(t) y = Transpose(h)", "Softmax"),
        ("y = CumSum(x, start)", "CumSum"),
        ("y = Slice(x, minus, far, zero, minus)", "Slice"),
        ("y = Pad(x, shift)", "Pad"),
        ("y = Trilu(x)", "Trilu"),
        ("y, at = TopK<axis = 0>(x, one)", "TopK"),
        ("t = Transpose(x) gram = MatMul(x, t) y = MatMul(gram, x)", "MatMul"),
        ('y = Einsum<equation = "na,ma->na">(x, x)', "Einsum"),
        ("twice = Concat<axis = 0>(x, x) size = Shape(x) y = Reshape(twice, fours)", "Concat"),
        ("h = Reshape(x, two_rows) t = Softmax<axis = 0>(h) y = Reshape(t, fours)", "Reshape"),
        ("t = Transpose(x) y = Reshape(t, fours)", "Reshape"),
        ("t = Transpose(x) line = Unsqueeze(t, one) h = Conv<pads = [1, 1]>(line, kernel)"
         " u = Flatten(h) y = Transpose(u)", "Conv"),
        (f"{POSITIONS} odd = Mod(n, two) f = Cast<to = 1>(odd) y = Mul(x, f)", "Mul"),
        ("best = ArgMax<axis = 1>(x) at = Transpose(best) h = GatherElements<axis = 1>(x, at)"
         " y = Transpose(h)", "GatherElements"),
        ("size = Size(x) count = Cast<to = 1>(size) y = Div(x, count)", "Div"),
        (f"{POSITIONS} f = Cast<to = 1>(rows) column = Unsqueeze(f, one) y = Add(x, column)", "Add"),
        (f"{POSITIONS} first = Mul(rows, start) y = Gather(x, first)", "Gather"),
        ("best = ArgMax<axis = 1, keepdims = 0>(x) y = Gather(x, best)", "Gather"),
        ("q, scale, point = DynamicQuantizeLinear(x) y = DequantizeLinear(q, scale, point)", "DynamicQuant"),
        ("yes = Greater(hundred, hundred) y = If(yes) <then_branch = a () => (float[N, 4] p) { p = Neg(x) },"
         " else_branch = b () => (float[N, 4] q) { q = Abs(x) }>", "If"),
    ],
)  # fmt: skip
def test_operators_that_mix_rows_are_named(tmp_path, steps, blamed):
    with pytest.raises(MayMixRows, match=f"^{blamed}"):
        check(tmp_path, steps)


def test_an_old_softmax_takes_in_all_later_axes(tmp_path):
    steps = "t = Transpose(x) h = Softmax<axis = 0>(t) y = Transpose(h)"
    check(tmp_path, steps, 13)
    with pytest.raises(MayMixRows, match=r"^Softmax"):
        check(tmp_path, steps, 11)


def test_a_neighbours_values_do_not_change_an_answer(tmp_path):
    """The bundle is made to look as an earlier release left it, which judged by made-up inputs alone."""
    model, bundle = graph_of(tmp_path / "m.onnx", SCALED_IF_LARGE), tmp_path / "m.haizen"
    candidates, report = compile_report(model, "--batch-sizes", "1,8", "-o", bundle)
    assert "Requests are never joined: ReduceMax works across rows." in report["notes"]
    assert {each["layout"]["max_batch"] for each in candidates.values()} == {1}

    def as_before(members):
        manifest = members["manifest.json"]
        manifest["haizen"], manifest["model"]["rows_are_independent"] = "0.0.1", True
        for each in manifest["plan"]["candidates"]:
            each["layout"]["max_batch"] = 8

    inputs = [np.full((1, 4), value, np.float32) for value in (0.5, 200)]
    assert [each["y"][0, 0] for each in haizen.load(rewritten(bundle, as_before)).batch(inputs)] == [0.5, 2]
    with serve(model) as server, ThreadPoolExecutor(8) as pool:
        answers = pool.map(lambda x: server.answer(json=x.tolist())["outputs"]["y"][0][0], inputs * 50)
        assert list(answers) == [0.5, 2] * 50


def test_int8_keeps_rows_apart_and_an_older_build_that_does_not_runs_them_singly(tmp_path):
    random = np.random.default_rng(0)
    text = "(float[N, 64] x) => (float[N, 64] y) { y = MatMul(x, w) }"
    model = save_graph(tmp_path / "m.onnx", text, w=random.random((64, 64), np.float32))
    rows = random.uniform(0.5, 1, (70, 1, 64)).astype(np.float32)
    (tmp_path / "s.jsonl").write_text("\n".join(json.dumps(row.tolist()) for row in rows))
    flags = ["--samples", tmp_path / "s.jsonl", "--batch-sizes", "1,8", "--min-agreement", 0.01]
    compile_report(model, *flags, "-o", tmp_path / "m.haizen")
    zipfile.ZipFile(tmp_path / "m.haizen").extractall(folder := tmp_path / "unpacked")
    manifest = read_manifest(folder)
    (int8,) = [each for each in manifest.plan.candidates if each.build.name == "onnxruntime int8"]
    assert not int8.build.mixes_rows
    # An earlier release's int8 took one scale from a whole run.
    steps = "q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z)"
    save_graph(folder / "older.onnx", text.replace("y = MatMul(x, w)", steps))
    for each in (int8.build, replace(int8.build, graph="older.onnx", mixes_rows=True)):
        build = LoadedBuild(folder, each, Layout(), 1, bare_task(manifest.model.graph))
        (alone,), (beside,) = (
            build.run([{"x": x}]) for x in (rows[0], np.concatenate([rows[0], 1000 * rows[1]]))
        )
        np.testing.assert_allclose(beside["y"][:1], alone["y"], rtol=1e-6)


@pytest.mark.slow
def test_a_saved_models_graph_is_judged_alike(tmp_path):
    tf = library("tensorflow")
    from haizen.compiler.independence.tensorflow_graph import SignatureGraph
    from haizen.core.predictor import Signature
    from haizen.core.tensors import TensorSpec
    from haizen.runtime.engines.tensorflow import saved_model

    module = tf.Module()
    module.w = tf.Variable(np.eye(4, dtype=np.float32))
    functions = {
        "dense": (lambda x: tf.nn.softmax(tf.reshape(x @ module.w, [tf.shape(x)[0], 2, 2]))[:, 0], None),
        "scaled": (lambda x: tf.where(tf.reduce_max(x) > 100, x / 100, x), "Max works across rows"),
        "reversed": (lambda x: x + tf.where(x > 100, x[::-1], 0), "StridedSlice works across rows"),
        "branch": (lambda x: tf.cond(x[0, 0] > 100, lambda: -x, lambda: x), "is not known"),
    }
    spec = tf.TensorSpec([None, 4], name="x")
    signatures = {
        name: tf.function(each).get_concrete_function(spec) for name, (each, _) in functions.items()
    }
    tf.saved_model.save(module, tmp_path, signatures)
    loaded = saved_model(tmp_path)
    for name, (_, reason) in functions.items():
        definition = loaded.meta_graph.signature_def[name]
        inputs, outputs = (
            tuple(TensorSpec(key, "float32", None, node=each.name) for key, each in side.items())
            for side in (definition.inputs, definition.outputs)
        )
        graph = SignatureGraph(loaded, Signature(name, "tensors", "tensors", inputs, outputs))
        with pytest.raises(MayMixRows, match=reason) if reason else contextlib.nullcontext():
            check_rows_stay_apart(graph, [{"x": np.ones((1, 4), "f4")}])
