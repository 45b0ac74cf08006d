"""The float32 build whose 3x3 convolutions run in tiles. No test depends on whether it is the fastest."""

import gc

import numpy as np
import onnx
import pytest
from models import save_graph
from support import compile_report, need

from haizen.core.predictor import Signature
from haizen.core.tensors import TensorSpec
from haizen.runtime.bundles.loading import with_its_spares
from haizen.runtime.bundles.manifest import Build, Layout, Model
from haizen.runtime.engines.base import installed_engines, variants_of
from haizen.tasks.tensors.config import TensorsConfig
from haizen.tasks.tensors.task import bare_task

PADDED = "<pads = [1, 1, 1, 1]>"


@pytest.fixture
def winograd():
    need("openvino" in installed_engines(), "OpenVINO is not installed")
    return variants_of("openvino")["winograd"]


def convolution(path, attributes=PADDED, kernel=(72, 64, 3, 3), shape="N, C, H, W", seed=0):
    random = np.random.default_rng(seed)
    weights, bias = random.normal(0, 0.05, kernel).astype(np.float32), random.random(kernel[0], np.float32)
    text = f"(float[{shape}] x) => (float[N, K, P, Q] y) {{ y = Conv{attributes}(x, w, b) }}"
    return save_graph(path, text, w=weights, b=bias)


def load(engine, graph, shapes, precision="float32", streams=2):
    return engine.load(graph, precision, threads=1, streams=streams, shapes=shapes)


def expected(graph, x):
    return load(installed_engines()["onnxruntime"], graph, None, "reference").run({"x": x})["y"]


def runs_in_tiles(session, shape):
    """A direct convolution lets a pixel touch 3x3 others, and a tiled one spreads its rounding further."""
    x = np.zeros(shape, np.float32)
    before = session.run({"x": x})["y"]
    x[0, :, 6, 6] = 499.9
    return (session.run({"x": x})["y"] != before)[0].any(axis=0).sum() > 9


@pytest.mark.parametrize(
    ("attributes", "kernel", "shape", "is_rewritten"),
    [
        (PADDED, (72, 64, 3, 3), (1, 64, 16, 16), True),
        (PADDED, (64, 67, 3, 3), (3, 67, 13, 22), True),
        ("", (64, 64, 3, 3), (2, 64, 19, 17), True),
        ("<pads = [0, 2, 1, 0]>", (64, 64, 3, 3), (1, 64, 17, 18), True),
        ('<auto_pad = "SAME_UPPER">', (64, 64, 3, 3), (1, 64, 15, 16), True),
        ('<auto_pad = "VALID">', (64, 64, 3, 3), (1, 64, 18, 19), True),
        ("<strides = [1, 2]>", (64, 64, 3, 3), (1, 64, 40, 40), False),
        ("<dilations = [2, 1]>", (64, 64, 3, 3), (1, 64, 24, 24), False),
        ("<group = 2>", (128, 64, 3, 3), (1, 128, 24, 24), False),
        ("", (64, 64, 3, 1), (1, 64, 24, 24), False),
        (PADDED, (64, 8, 3, 3), (1, 8, 24, 24), False),
        (PADDED, (64, 64, 3, 3), (1, 64, 8, 8), False),
    ],
)
def test_it_gives_the_references_numbers(winograd, tmp_path, attributes, kernel, shape, is_rewritten):
    graph = convolution(tmp_path / "m.onnx", attributes, kernel)
    x, session = (
        np.random.default_rng(1).normal(size=shape).astype(np.float32),
        load(winograd, graph, {"x": shape}),
    )
    np.testing.assert_allclose(session.run({"x": x})["y"], expected(graph, x), atol=2e-4)
    assert winograd.suits(graph, {"x": shape}) == runs_in_tiles(session, shape) == is_rewritten


@pytest.mark.parametrize("mark", [-999, 1e20, -3.4e38])
def test_a_mark_of_missing_data_does_not_drown_its_neighbours(winograd, tmp_path, mark):
    graph, x = convolution(tmp_path / "m.onnx"), np.full((1, 64, 16, 16), 0.01, np.float32)
    x[0, 0, 6, 6] = mark
    signature = Signature("graph", "tensors", "tensors", outputs=(TensorSpec("y", "float32", None),))
    model, build = (
        Model("m", TensorsConfig(), signature, graph.name),
        Build("openvino", "float32", graph.name, variant="winograd"),
    )
    loaded = with_its_spares(
        tmp_path, model, build, Layout(buckets=({"x": x.shape},)), 1, bare_task(signature)
    )
    found = loaded.run([{"x": x}])[0]["y"]
    np.testing.assert_allclose(found, expected(graph, x), rtol=1e-4, atol=1e-6)


def test_a_graph_whose_sizes_cannot_be_inferred_is_passed_over(winograd, tmp_path):
    model = onnx.load(graph := convolution(tmp_path / "m.onnx"))
    model.graph.node.append(onnx.helper.make_node("Odd", ["y"], ["z"], domain="undeclared"))
    onnx.save(model, graph)
    assert not winograd.suits(graph, {"x": (1, 64, 16, 16)})


def test_a_size_that_is_in_no_bucket_still_runs(winograd, tmp_path):
    graph, x = convolution(tmp_path / "m.onnx"), np.ones((1, 64, 21, 20), np.float32)
    np.testing.assert_allclose(load(winograd, graph, None).run({"x": x})["y"], expected(graph, x), atol=2e-4)


def test_sessions_share_only_equal_weights_and_outlive_each_other(winograd, tmp_path):
    x, sessions = np.random.default_rng(1).random((1, 64, 16, 16), np.float32), []
    for seed, streams in ((0, 1), (0, 2), (1, 1), (1, 2)):
        graph = convolution(tmp_path / "m.onnx", seed=seed)
        sessions.append((load(winograd, graph, {"x": x.shape}, streams=streams), expected(graph, x)))
    while sessions:
        session, answer = sessions.pop(0)
        gc.collect()
        np.testing.assert_allclose(session.run({"x": x})["y"], answer, atol=2e-4)


def test_the_compiler_checks_and_times_it_beside_the_others(winograd, tmp_path):
    candidates, _ = compile_report(convolution(tmp_path / "m.onnx", shape="N, 64, 16, 16"), cwd=tmp_path)
    assert candidates["openvino-winograd float32"]["outcome"] in ("chosen", "passed")
    assert candidates["openvino-winograd float32"]["per_second"] > 0
