"""What a compile beside live traffic leaves out, and that it leaves out nothing that could fail a build."""

import msgspec
import numpy as np
import pytest
from models import save_graph
from support import library

from haizen.compiler.autotune import compile_job
from haizen.compiler.autotune.bundle import in_the_lanes_of
from haizen.compiler.autotune.reference import LiveReference
from haizen.compiler.autotune.sample import LiveSample
from haizen.compiler.autotune.strategy import LiveStrategy, Serving
from haizen.compiler.checking.samples import load_samples
from haizen.compiler.importers.bundle import portable_part
from haizen.core.model_spec import ModelSpec
from haizen.modalities.tensor.numpy_files import write_npz
from haizen.runtime.bundles.manifest import Layout, read_manifest
from haizen.runtime.engines.base import installed_engines
from haizen.tasks.base import create_task

SHAPES = [{"x": (1, 2, 4, 4)}]


@pytest.fixture(scope="module")
def served(tmp_path_factory, home):
    """The float32 bundle of a convolution that doubles its input."""
    folder, text = (
        tmp_path_factory.mktemp("live"),
        "(float[N, 2, H, W] x) => (float[N, 2, H, W] y) { y = Conv(x, w) }",
    )
    graph = save_graph(folder / "m.onnx", text, w=2 * np.eye(2, dtype=np.float32).reshape(2, 2, 1, 1))
    compile_job.send(compile_job.CompileJob("m", str(graph), str(folder / "bundle"), SHAPES))
    return folder / "bundle"


def test_engines_that_are_level_are_not_raced_so_every_start_chooses_the_same(served):
    plan = read_manifest(served).plan
    expected = "openvino" if "openvino" in installed_engines() else "onnxruntime"
    assert plan.chosen.build.name == f"{expected} float32"
    assert all(each.outcome == "skipped" for each in plan.candidates if each is not plan.chosen)


def test_a_sample_takes_its_own_live_answer_and_any_other_the_references(served, tmp_path):
    model, sample = read_manifest(served).model, LiveSample(tmp_path, 0.97)
    for value, answer in ((1, 7), (2, None), (3, 9)):
        x = np.full((1, 2, 4, 4), value, np.float32)
        sample.offer(write_npz({"x": x}), ".npz", answer and write_npz({"y": np.full_like(x, answer)}))
    assert sample.held == 3
    task = create_task(model.task, model.graph, served)
    reference = LiveReference(served, model, task, tmp_path, served)
    checks = map(reference.sample_check, load_samples(str(tmp_path), task, 0.97).judged)
    assert {check.feeds["x"].max(): check.truth["y"].max() for check in checks} == {1: 7, 2: 4, 3: 9}


def test_the_serving_build_is_checked_again_unless_its_files_are_the_same(served, tmp_path):
    def carried(name, manifest):
        (tmp_path / name).mkdir()
        imported, serving = portable_part(served, manifest), Serving(served, manifest)
        return LiveStrategy(
            "m", imported, SHAPES, ModelSpec(), tmp_path / name, serving, False
        )._still_serving()

    manifest = read_manifest(served)
    assert [each.build for each in carried("same", manifest)] == [manifest.plan.chosen.build]
    assert not carried("other", msgspec.structs.replace(manifest, files=manifest.files | {"graph.onnx": "0"}))


def test_a_learnt_build_still_packs_in_the_workers_lanes(served):
    plan = read_manifest(served).plan
    packed = msgspec.structs.replace(plan.chosen, layout=Layout(4, True, 32, run_tokens=256))
    fitted = in_the_lanes_of(Layout(2, False, 16), msgspec.structs.replace(plan, candidates=(packed,)))
    assert fitted.chosen.layout == Layout(2, False, 16, run_tokens=256)


def test_buckets_fit_the_graph_unless_the_task_has_inputs_of_its_own(served):
    model = msgspec.structs.replace(read_manifest(served).model, task_graph="task.onnx")
    assert list(model.graph_buckets) == SHAPES
    assert not msgspec.structs.replace(model, buckets=({"haizen_pixels": (1, 4, 4, 3)},)).graph_buckets


def test_the_use_of_an_output_is_not_judged_while_another_lane_may_still_read_it():
    torch = library("torch")
    from haizen.compiler.autotune.modules.ranking import Uses, UseTracker

    uses, first, second = Uses(), torch.ones(1, 3), torch.ones(1, 3)
    with UseTracker():
        assert uses.follow({"y": first}) is None
        first.argmax(1)
    with UseTracker():
        assert all(uses.follow({"y": each}) is None for each in (second, *torch.ones(5, 1, 3)))
        second.tolist()
    assert uses.follow({"y": first}) == {}
