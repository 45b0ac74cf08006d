"""A reduced build of a task that ranks runs close calls again, and its stated agreement holds."""

import json
import zipfile
from pathlib import Path

import msgspec
import numpy as np
import pytest
from bundle_files import manifest_of, rewritten, with_engines, with_the_build
from leads import assert_the_lead_tells_agreement
from models import save_graph
from odd_engines import Noisy
from pictures import picture, saved
from support import serve, succeed, wait_until

import haizen
from haizen.compiler.selection.evaluation import Evaluation, run_evaluation
from haizen.compiler.selection.guarding import with_reruns_counted
from haizen.compiler.selection.margins import MissRate
from haizen.core.predictor import Signature
from haizen.core.tensors import TensorSpec
from haizen.runtime.bundles.manifest import Build, Candidate, Guard, Model, read_manifest
from haizen.runtime.bundles.reruns import guarded
from haizen.runtime.engines.base import installed_engines
from haizen.tasks.base import create_task
from haizen.tasks.tensors.config import TensorsConfig

NOISY, NOISE = "noisy bfloat16", 0.25


def photo(seed):
    return saved(picture(90, 80, seed))


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    """Returns a classifier's bundle, compiled for 99.5% on 80 photos, with its report and environment."""
    folder = tmp_path_factory.mktemp("guard")
    text = "(float[N, 3, 8, 8] x) => (float[N, 3] logits) { flat = Flatten(x) logits = MatMul(flat, w) }"
    save_graph(
        folder / "m" / "model.onnx", text, w=np.random.default_rng(0).normal(0, 1, (192, 3)).astype("f")
    )
    settings = {"input_size": [3, 8, 8], "crop_pct": 1, "mean": [0.5] * 3, "std": [0.5] * 3}
    config = {"architecture": "linear", "num_classes": 3, "pretrained_cfg": settings}
    (folder / "m" / "config.json").write_text(json.dumps(config))
    (folder / "samples").mkdir()
    for seed in range(80):
        (folder / "samples" / f"{seed}.jpg").write_bytes(photo(seed))
    env = with_engines(folder, "Noisy") | {"ROUNDING": str(NOISE)}
    flags = "--samples", "samples", "--min-agreement", 0.995, "--keep-samples"
    report = succeed("compile", "m", *flags, env=env, cwd=folder).stdout
    return folder / "m.haizen", report, env


def noisy_candidate(bundle):
    candidates = msgspec.convert(manifest_of(bundle)["plan"]["candidates"], list[Candidate])
    return next(each for each in candidates if each.build.name == NOISY)


def test_close_calls_get_the_exact_answer_and_the_others_the_reduced_builds(compiled):
    bundle, report, env = compiled
    candidate = noisy_candidate(bundle)
    guard, moves = candidate.build.guard, candidate.moves
    assert guard.agreement >= 0.995 - 1e-9 and 0 < guard.share <= 0.5 and candidate.judged == 60
    assert moves.typical <= moves.one_in_ten <= moves.rarest < 0.2
    assert f"{guard.share:.1%}, at gaps under {guard.margin:.3g}" in report and "one in 60" in report

    exact, asked, again = (
        haizen.load(bundle.with_name("m"), exact_decoding=True),
        "?function_to_apply=none",
        0,
    )
    with serve(with_the_build(bundle, NOISY), env=env) as server:
        for data in map(photo, range(100, 220)):
            found, expected = server.answer(data, f"/predict{asked}"), exact(data, function_to_apply="none")
            assert found[0]["index"] == expected[0]["index"]
            if [each["score"] for each in found] == pytest.approx([e["score"] for e in expected], abs=1e-4):
                again += 1
            else:
                assert found[0]["score"] - found[1]["score"] >= guard.margin
        assert 0 < again < 80
        wait_until(lambda: server.metric("haizen_build_reruns_total") == again)


@pytest.mark.parametrize("growth", [1, 1.2, 1.3])
def test_the_guard_is_wider_on_a_cpu_where_the_error_is_larger(compiled, tmp_path, monkeypatch, growth):
    monkeypatch.setitem(installed_engines(), "noisy", Noisy())
    monkeypatch.setenv("ROUNDING", str(NOISE * growth))
    zipfile.ZipFile(compiled[0]).extractall(tmp_path)
    build, model = noisy_candidate(compiled[0]).build, read_manifest(tmp_path).model
    after = run_evaluation(Evaluation(str(tmp_path), model, build, str(tmp_path / "checks.npz"), "error"))
    assert after.outcome == ("passed" if growth < 1.25 else "failed")
    assert build.guard.wider.margin > build.guard.margin
    assert after.build.guard.margin == (build.guard.wider if growth == 1.2 else build.guard).margin


def test_a_stricter_agreement_than_the_guards_is_not_promised(compiled):
    candidate = noisy_candidate(compiled[0])
    assert candidate.agreed == candidate.judged
    assert candidate.falls_short_of(0.999) and not candidate.falls_short_of(0.995)


@pytest.mark.parametrize(("wanted", "holds"), [(0.99, True), (0.999, False)])
def test_a_stricter_agreement_also_binds_the_fallbacks_and_the_decoder(compiled, tmp_path, wanted, holds):
    bundle, _, env = compiled
    changed = rewritten(
        with_the_build(bundle, "onnxruntime float32"),
        lambda members: members["manifest.json"]["model"].update(decoder_agreement=0.995),
    )
    finished = succeed("compile", changed, "--min-agreement", wanted, "-o", tmp_path / "s.haizen", env=env)
    assert "checking" not in finished.stderr
    assert (noisy_candidate(tmp_path / "s.haizen").outcome == "passed") == holds
    assert manifest_of(tmp_path / "s.haizen")["model"]["task"]["image"]["fast"] == holds


def ranking_graph():
    specs = (TensorSpec("y", "float32", (None, 3)),)
    model = Model("m", TensorsConfig({"y": "top-1"}), Signature("graph", "tensors", "tensors", specs, specs))
    return msgspec.structs.replace(model, rows_are_independent=True), create_task(
        model.task, model.graph, Path()
    )


@pytest.mark.parametrize("ends_in_a_softmax", [False, True])
def test_only_the_close_rows_of_a_batch_run_again(ends_in_a_softmax):
    model, task = ranking_graph()
    logits = np.float32([[3, 1, 0], [5, 4.5, 0], [0, np.nan, 1], [-9, -2, -3.5]])
    found = np.exp(logits) / np.exp(logits).sum(1, keepdims=True) if ends_in_a_softmax else logits
    feeds = {"y": np.full((4, 3), 7, np.float32)}
    answer = guarded(model, task, 1, feeds, {"y": found}, lambda row: row)["y"]
    assert np.array_equal(answer, [found[0], [7] * 3, [7] * 3, found[3]])
    assert_the_lead_tells_agreement(task, {"y": logits[:2]})


def test_the_rate_that_is_compared_counts_the_reruns():
    exact = Candidate(Build("e", "float32", ""), "passed", per_second=10)
    reduced = Candidate(Build("e", "int8", "", guard=Guard(1, 0.25, 0.99)), "passed", per_second=40)
    assert [each.per_second for each in with_reruns_counted([exact, reduced])] == [10, 20]


def population(kind):
    """Returns the gaps and shifts of a model with two classes, whose reduced build flips about one in 60."""
    random = np.random.default_rng(0)
    exact = random.normal(0, 8, 100_000)
    noise = {"normal": random.normal(0, 0.4, exact.shape), "heavy": 0.3 * random.standard_t(3, exact.shape)}
    found = exact + noise.get(kind, noise["normal"])
    if kind == "saturating":  # Only close calls move much, as in a sentiment model.
        exact, found = np.tanh(exact / 3), np.tanh(found / 3)
    return np.abs(found), np.abs(found) - np.sign(found) * exact


@pytest.mark.parametrize("kind", ["normal", "heavy", "saturating"])
def test_the_bound_holds_on_unseen_inputs(kind):
    (gaps, shifts), random, held = population(kind), np.random.default_rng(1), []
    for chosen in random.integers(len(gaps), size=(40, 75)):
        rate = MissRate(gaps[chosen], shifts[chosen], shifts[chosen] >= gaps[chosen])
        if (margin := rate.least_margin(0.005, np.median(gaps[chosen]))) is not None:
            held.append(((shifts >= gaps) & (gaps >= margin)).mean() <= 0.005)
    assert held.count(False) <= 2
    assert len(held) >= 10  # To refuse every time would hold too, but be of no use.


def test_a_guard_that_is_not_needed_is_left_out_and_certainty_is_never_claimed():
    rate = MissRate(np.linspace(0.5, 9, 60), np.full(60, 1e-4), np.zeros(60, bool))
    assert rate.least_margin(0.005, 5) == 0
    assert rate.least_margin(0.001, 5) is None
