"""Close builds are timed again side by side, and those timings decide."""

import onnx
from models import doubler
from msgspec.structs import replace

from haizen.compiler.importers.base import Imported
from haizen.compiler.onnx.strategy import OnnxStrategy
from haizen.compiler.selection.choice import choose
from haizen.compiler.selection.evaluation import Evaluation
from haizen.core.model_spec import ModelSpec
from haizen.host import cpu
from haizen.runtime.bundles.checks import write_checks
from haizen.runtime.bundles.manifest import Build, Candidate


def test_the_leading_builds_are_timed_again_and_the_others_are_not(tmp_path, monkeypatch):
    (folder := tmp_path / "build").mkdir()
    strategy = OnnxStrategy("m", Imported(onnx.load(doubler(tmp_path / "m.onnx"))), [], ModelSpec(), folder)
    write_checks(checks := tmp_path / "checks.npz", strategy.ask_the_reference())
    model = replace(strategy.model, buckets=())
    plain = Build("onnxruntime", "float32", model.task_graph)
    # No real build is as slow as these, so a rate that is left as it was shows that it was not timed.
    rates = {plain: 1.0, model.reference_build: 0.9, replace(plain, mixes_rows=True): 0.1}
    candidates = [
        Candidate(build, "passed", latency_ms=1000, per_second=rate) for build, rate in rates.items()
    ]
    monkeypatch.setattr(cpu, "is_timing_quick", lambda: False)

    *leaders, far_behind = choose(candidates, Evaluation(str(folder), model, plain, str(checks)))

    assert all(each.per_second > 10 and each.latency_ms < 1000 for each in leaders)
    assert sorted(each.outcome for each in leaders) == ["chosen", "passed"]
    assert (far_behind.per_second, far_behind.outcome) == (0.1, "passed")
