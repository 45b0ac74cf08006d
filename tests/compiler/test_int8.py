"""int8 for dense layers: a scale for each token, exact sums on any CPU, and float32 where it is needed."""

import json

import numpy as np
import onnx
import pytest
from models import save_graph
from support import compile_report

from haizen.compiler.independence.onnx_graph import OnnxGraph
from haizen.compiler.independence.rules import check_rows_stay_apart
from haizen.compiler.int8.graph import Int8Graph
from haizen.compiler.int8.scales import round_weights
from haizen.compiler.int8.sparing import layers_to_spare
from haizen.core.predictor import Signature
from haizen.runtime.engines.onnxruntime import OnnxRuntime
from haizen.tasks.comparator import relative_error
from haizen.tasks.tensors.task import bare_task

WIDTH = 64
PRODUCT = "y = MatMul(x, w)"


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def graph_of(folder, steps, opset=17, shape=f"N, T, {WIDTH}", **weights):
    text = f"(float[{shape}] x) => (float[{shape}] y) {{ {steps} }}"
    usual = {"w": normal(WIDTH, WIDTH, seed=1), "v": normal(WIDTH, WIDTH, seed=2), "b": normal(WIDTH, seed=3)}
    return save_graph(folder / "m.onnx", text, f'"" : {opset}', **usual | weights)


def quantised(graph, samples):
    (scratch := graph.parent / "scratch").mkdir()
    (folder := graph.parent / "int8").mkdir()
    return Int8Graph(graph, [{"x": x[None]} for x in samples], scratch).save(folder)


def runner(graph):
    session = OnnxRuntime().load(graph, "int8", threads=1, streams=1, shapes=None)
    return lambda x: session.run({"x": x})["y"]


def error_of(graph, samples, x):
    return relative_error([{"y": runner(quantised(graph, samples))(x)}], [{"y": runner(graph)(x)}])


def operators(graph):
    return [node.op_type for node in onnx.load(graph).graph.node]


@pytest.mark.parametrize("opset", [9, 13, 17, 21])
def test_products_of_one_input_share_its_quantisation_in_any_opset(tmp_path, opset):
    graph = graph_of(tmp_path, "q = MatMul(x, w) k = MatMul(x, v) s = Add(q, k) y = Add(s, b)", opset)
    assert 0 < error_of(graph, normal(16, 8, WIDTH), normal(3, 5, WIDTH, seed=4)) < 0.015
    found = operators(tmp_path / "int8/graph.onnx")
    assert [found.count(each) for each in ("QuantizeLinear", "MatMulIntegerToFloat", "MatMul")] == [1, 2, 0]


@pytest.mark.parametrize(
    ("attributes", "is_rewritten"),
    [("transB = 1", True), ("alpha = 0.25", True), ("beta = 3.0", False), ("transA = 1", False)],
)
def test_gemms_attributes_are_honoured_or_it_stays_in_float32(tmp_path, attributes, is_rewritten):
    graph = graph_of(tmp_path, f"h = Gemm<{attributes}>(x, w, b) y = MatMul(h, v)", shape="?, ?")
    x = normal(WIDTH, WIDTH)
    (scratch := tmp_path / "scratch").mkdir()
    int8 = Int8Graph(graph, [{"x": x}], scratch).save(tmp_path)
    assert relative_error([{"y": runner(int8)(x)}], [{"y": runner(graph)(x)}]) < 0.02
    assert ("Gemm" not in operators(int8)) == is_rewritten


@pytest.mark.parametrize(
    "steps",
    [
        "h = MatMul(x, w) r = Relu(h) y = MatMul(r, v)",
        "t = Transpose<perm = [1, 0, 2]>(x) h = MatMul(t, w) y = Transpose<perm = [1, 0, 2]>(h)",
    ],
    ids=["rows first", "tokens first"],
)
def test_rows_are_proven_to_stay_apart_and_do(tmp_path, steps):
    int8, x = quantised(graph_of(tmp_path, steps), normal(16, 8, WIDTH)), normal(3, 5, WIDTH)
    check_rows_stay_apart(OnnxGraph(int8), [{"x": x}])
    x[1], x[2] = 1e6 * x[1], np.nan
    np.testing.assert_array_equal(runner(int8)(x)[:1], runner(int8)(x[:1]))


def test_a_token_of_any_size_keeps_its_precision(tmp_path):
    """The samples are never negative and all of one size, but they fix no range."""
    graph = graph_of(tmp_path, PRODUCT)
    run = runner(quantised(graph, np.abs(normal(16, 8, WIDTH))))
    sizes = np.array([1e-20, 1, 1e30, -1], np.float32)[:, None]
    x = np.abs(normal(1, 1, WIDTH))
    found, expected = run(x * sizes)[0] / sizes, runner(graph)(x)[0]
    errors = np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected)
    assert (errors < [0.015, 0.015, 0.015, 0.1]).all()
    assert not run(np.zeros((1, 2, WIDTH), np.float32)).any()
    assert run(np.zeros((2, 0, WIDTH), np.float32)).shape == (2, 0, WIDTH)


@pytest.mark.parametrize("bad", [-1, 0], ids=["NaN", "infinity"])
def test_a_value_that_is_not_finite_never_becomes_a_plausible_answer(tmp_path, bad):
    graph = graph_of(tmp_path, "l = Log(x) r = Add(l, b) y = MatMul(r, w)")
    x = np.full((1, WIDTH + 1, WIDTH), 2, np.float32)
    np.fill_diagonal(x[0, :WIDTH], bad)  # A vectorised maximum overlooks NaN in some places only.
    found = runner(quantised(graph, x))(x)[0]
    assert not np.isfinite(found[:WIDTH]).any()
    assert np.isfinite(found[WIDTH]).all()


@pytest.mark.parametrize("size", [0.01, 3], ids=["far from its bound", "at its bound"])
@pytest.mark.parametrize("activation", ["Gelu", "Relu"])
def test_an_activations_known_bound_costs_no_precision(tmp_path, activation, size):
    graph = graph_of(tmp_path, f"a = {activation}(x) y = MatMul(a, w)", 20, f"1, T, {WIDTH}")
    assert 0 < error_of(graph, size * normal(16, 8, WIDTH), size * normal(1, 9, WIDTH, seed=5)) < 0.015
    assert ("ReduceMin" in operators(tmp_path / "int8/graph.onnx")) == (activation == "Gelu" and size < 1)


def test_a_channel_of_outliers_does_not_drown_the_others(tmp_path):
    sizes = np.ones(WIDTH, np.float32)
    sizes[7] = 100
    graph = graph_of(tmp_path, PRODUCT, w=normal(WIDTH, WIDTH) / sizes[:, None])
    assert error_of(graph, normal(16, 8, WIDTH) * sizes, normal(4, 8, WIDTH, seed=5) * sizes) < 0.03


@pytest.mark.parametrize("width", [1, 7, 64, 513])
def test_no_pair_of_weights_can_saturate_a_sum_of_16_bits(tmp_path, width):
    matrix = np.random.default_rng(width).standard_t(3, (width, 40)).astype(np.float32)
    matrix[:, 0], matrix[:, 1], matrix[:, 2] = 0, 1, -1
    rounded, scales = round_weights(matrix)
    assert (np.abs(rounded * scales - matrix) <= 0.51 * scales).all()
    assert np.abs(rounded).max() > 64
    assert 255 * np.abs(rounded[:-1:2].astype(int) + rounded[1::2]).max(initial=0) < 2**15

    text = f"(uint8[N, {width}] x) => (int32[N, 40] y) {{ y = MatMulInteger(x, w) }}"
    run = runner(save_graph(tmp_path / "m.onnx", text, w=rounded))
    worst = np.vstack([rounded.T > 0, rounded.T < 0]).astype(np.uint8) * 255
    np.testing.assert_array_equal(run(worst), worst.astype(int) @ rounded)


def test_a_weight_that_a_branch_also_reads_is_kept(tmp_path):
    steps = """h = MatMul(x, w) m = ReduceMax<keepdims = 0>(x) c = IsNaN(m)
        y = If(c) <then_branch = one () => (float[N, T, 64] a) { a = Identity(h) },
                   else_branch = other () => (float[N, T, 64] z) { z = MatMul(h, w) }>"""
    assert 0 < error_of(graph_of(tmp_path, steps), normal(16, 8, WIDTH), normal(2, 5, WIDTH)) < 0.02


def test_a_graph_without_a_dense_layer_is_refused(tmp_path):
    with pytest.raises(ValueError, match="no product with a constant float32 matrix"):
        quantised(graph_of(tmp_path, "y = Add(x, b)"), normal(16, 8, WIDTH))


@pytest.mark.parametrize(
    ("errors", "spared"),
    [([0.001, 0.05, 0.001, 0.03, 0.001], ["1", "3"]), ([0.03] * 5, [])],
    ids=["two bad layers", "hopeless"],
)
def test_only_the_layers_that_break_the_tasks_rule_are_spared(errors, spared):
    """Bare tensors agree to within 2%, and here each layer in int8 moves one value of its own."""
    work = dict.fromkeys("01234", 1.0)

    def trial(in_float32, samples):
        moved = [0 if name in in_float32 else error for name, error in zip(work, errors, strict=True)]
        return [{"y": np.array([1, *moved], np.float32)} for _ in samples]

    signature = Signature("graph", "tensors", "tensors", (), ())
    assert layers_to_spare(work, trial, bare_task(signature), [{}] * 16, 0.97) == spared


def test_int8_that_disagrees_is_made_again_with_its_worst_layer_in_float32(tmp_path):
    """The second layer takes a large offset away, which an input in int8 would not survive."""
    steps = "h = MatMul(x, w) r = Tanh(h) o = Add(r, offset) c = MatMul(o, centre) y = MatMul(c, v)"
    turns = [np.linalg.qr(normal(WIDTH, WIDTH, seed=seed))[0] for seed in (1, 2)]
    weights = {"w": turns[0], "v": turns[1], "centre": np.eye(WIDTH, dtype=np.float32) - 1 / WIDTH}
    model = graph_of(tmp_path, steps, shape=f"N, {WIDTH}", offset=np.float32(100), **weights)
    (tmp_path / "s.jsonl").write_text("\n".join(json.dumps(x.tolist()) for x in normal(200, 1, WIDTH)))
    flags = ["--samples", tmp_path / "s.jsonl", "--target", "linux-x86_64", "--min-agreement", 0.9]
    candidates, report = compile_report(model, *flags, "-o", tmp_path / "m.haizen")
    int8 = candidates["onnxruntime int8"]
    assert int8["outcome"] in ("chosen", "passed"), report
    assert not int8["build"]["mixes_rows"]
    assert any("made again with 1 of its layers in float32" in note for note in report["notes"])
