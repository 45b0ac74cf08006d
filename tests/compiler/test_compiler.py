"""What the compiler checks, reports and stores. No test depends on which build is the fastest."""

import json
import shutil
import zipfile

import numpy as np
import onnx
import pytest
from bundle_files import manifest_of, rewritten, with_engines
from models import doubler, save_graph, tiny_text_classifier
from pictures import picture, saved
from support import FULL_TIMING, compile_report, error_line, haizen, need, predictions, serve, succeed

from haizen.compiler.checking.probes import tensor_probes
from haizen.compiler.importers.input_shapes import read_input_shapes
from haizen.core.tensors import TensorSpec
from haizen.runtime.bundles.checks import read_checks
from haizen.runtime.engines.base import installed_engines

HOLDS = ("chosen", "passed")


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def photo_folder(folder, count):
    folder.mkdir()
    for seed in range(count):
        (folder / f"{seed}.jpg").write_bytes(saved(picture(90, 80, seed)))
    return folder


def tensor_samples(path, count=70):
    path.write_text("".join(f"[[{n + 1}, {n * n}]]\n" for n in range(count)))
    return path


def test_without_samples_only_float32_is_tried(classifier):
    candidates, _ = compile_report(classifier, env=FULL_TIMING)
    assert candidates.keys() == {f"{engine} float32" for engine in installed_engines()}
    assert sorted(each["outcome"] for each in candidates.values()) == [
        "chosen",
        *["passed"] * (len(candidates) - 1),
    ]
    assert all(each["latency_ms"] and each["per_second"] and each["reason"] for each in candidates.values())
    text = succeed("compile", classifier, env=FULL_TIMING).stdout
    assert "CHOSEN: the fastest that holds" in text
    assert "No --samples, so int8 and bfloat16 were not tried." in text


def test_a_bundle_answers_as_its_source_and_needs_nothing_else(classifier, tmp_path, photo_server):
    source = shutil.copytree(classifier, tmp_path / "copy")
    succeed("compile", source, "-o", "m.haizen")
    shutil.rmtree(source)
    assert str(tmp_path).encode() not in (tmp_path / "m.haizen").read_bytes()
    with serve("m.haizen", env={"HAIZEN_HOME": str(tmp_path / "fresh")}) as server:
        assert server.answer(saved(picture())) == photo_server.answer(saved(picture()))
        assert "checking" not in server.log


def test_the_cache_is_used_until_the_model_changes_or_the_cache_is_damaged(tmp_path):
    env, model = {"HAIZEN_HOME": str(tmp_path / "home")}, doubler(tmp_path / "m.onnx")
    (tmp_path / "x.json").write_text("[[1, 2]]")

    def answer_and_compiled():
        finished = succeed("predict", model, "x.json", env=env)
        return json.loads(finished.stdout)["outputs"]["y"], "checking" in finished.stderr

    assert answer_and_compiled() == ([[2, 4]], True)
    assert answer_and_compiled() == ([[2, 4]], False)
    negate = "(float[N, 2] x) => (float[N, 2] y) { y = Neg(x) }"
    save_graph(next(tmp_path.glob("home/cache/builds/*/graph.onnx")), negate)
    assert answer_and_compiled() == ([[2, 4]], True)
    save_graph(model, negate)
    assert answer_and_compiled() == ([[-1, -2]], True)


def test_an_engine_that_is_wrong_or_crashes_loses_and_the_report_says_why(tmp_path):
    env = with_engines(tmp_path, "Sloppy", "Crashing")
    candidates, _ = compile_report(doubler(tmp_path / "m.onnx"), env=env)
    assert candidates["sloppy float32"]["outcome"] == candidates["crashing float32"]["outcome"] == "failed"
    assert "where the reference has" in candidates["sloppy float32"]["reason"]
    assert "SIGKILL" in candidates["crashing float32"]["reason"]
    assert succeed("compile", tmp_path / "m.onnx", env=env, cwd=tmp_path).stdout.count("FAILED: ") == 2
    assert candidates["onnxruntime float32"]["outcome"] in HOLDS


def test_when_no_build_can_be_shown_to_match_the_reference_itself_serves(tmp_path):
    noisy = "(float[N, 2] x) => (float[N, 2] y) { noise = RandomNormalLike(x) y = Add(x, noise) }"
    candidates, _ = compile_report(save_graph(tmp_path / "m.onnx", noisy))
    assert candidates["onnxruntime reference"]["outcome"] == "chosen"
    assert candidates["onnxruntime reference"]["layout"]["max_batch"] == 1


def test_samples_are_split_and_every_precision_is_judged_on_unseen_ones(classifier, tmp_path):
    samples = photo_folder(tmp_path / "samples", 80)
    (samples / "Thumbs.db").write_bytes(b"\xd0\xcf")
    (samples / "again").mkdir()
    shutil.copy(samples / "1.jpg", samples / "again" / "copy.jpg")
    candidates, report = compile_report(
        classifier,
        "--samples",
        samples,
        "--min-agreement",
        0.5,
        "--keep-samples",
        "-o",
        "m.haizen",
        env=FULL_TIMING,
    )
    engines = installed_engines().items()
    assert candidates.keys() == {f"{name} {each}" for name, engine in engines for each in engine.precisions()}
    assert all(each["judged"] == 60 and each["outcome"] in HOLDS for each in candidates.values()), candidates
    notes = " ".join(report["notes"])
    for said in ("20 samples calibrated", "Thumbs.db", "1 repeated", "holds 32 of your samples"):
        assert said in notes
    assert len(predictions("m.haizen", samples / "1.jpg")[0]) == 5


def test_too_few_samples_is_said_and_not_passed(classifier, tmp_path):
    samples = photo_folder(tmp_path / "samples", 10)
    for n in range(90):
        shutil.copy(samples / f"{n % 10}.jpg", samples / f"copy{n}.jpg")
    candidates, _ = compile_report(classifier, "--samples", samples)
    for name, each in candidates.items():
        assert (each["outcome"] in HOLDS) == name.endswith("float32")
    assert (
        "too few samples to judge: 10 distinct, and it needs 66" in candidates["onnxruntime int8"]["reason"]
    )


def test_a_build_under_the_agreement_fails(tmp_path):
    env = with_engines(tmp_path, "Rounding") | {"ROUNDING": "0.05"}
    candidates, _ = compile_report(
        doubler(tmp_path / "m.onnx"), "--samples", tensor_samples(tmp_path / "s.jsonl"), env=env
    )
    rounding = candidates["rounding bfloat16"]
    assert (rounding["outcome"], rounding["agreed"], rounding["judged"]) == ("failed", 0, 53)
    assert rounding["reason"] == "its agreement is under 97.0%"
    report = succeed("compile", "m.onnx", "--samples", "s.jsonl", env=env, cwd=tmp_path).stdout
    assert "ruled out: its agreement is under 97.0%" in report and "FAILED" not in report


@pytest.mark.parametrize(
    ("flags", "error_there", "outcomes", "reason"),
    [
        (["--keep-samples"], "0.001", HOLDS, ""),
        (["--keep-samples"], "0.01", ("failed",), "is 0.01 on this CPU, and was 0.001"),
        ([], "0.001", ("skipped",), "holds no samples"),
    ],
)
def test_a_bundle_is_checked_again_on_a_new_kind_of_cpu(tmp_path, flags, error_there, outcomes, reason):
    env = with_engines(tmp_path, "Rounding") | {"ROUNDING": "0.001"}
    samples = tensor_samples(tmp_path / "s.jsonl")
    before, _ = compile_report(doubler(tmp_path / "m.onnx"), "--samples", samples, *flags, env=env)
    assert before["rounding bfloat16"]["outcome"] in HOLDS
    stored = read_checks(zipfile.ZipFile("m.haizen").extract("checks.npz"))
    assert sum(check.is_sample for check in stored) == (32 if flags else 0)

    moved = rewritten(
        "m.haizen", lambda members: members["manifest.json"]["plan"]["machine"].update(cpu="Other")
    )
    env["ROUNDING"] = error_there
    after, report = compile_report(moved, "-o", "again.haizen", env=env)
    assert after["rounding bfloat16"]["outcome"] in outcomes
    assert reason in after["rounding bfloat16"]["reason"]
    assert "Compiled on Other" in report["notes"][0]
    assert "checking" not in haizen("compile", moved, "-o", "again.haizen", env=env).stderr


def test_fast_decoding_gives_way_where_it_would_change_answers(tmp_path):
    """This model's class is whether one pixel's value is odd."""
    save_graph(
        tmp_path / "m" / "model.onnx",
        """(float[N, 3, 8, 8] x) => (float[N, 2] logits) {
            flat = Flatten(x) pixel = Gather<axis = 1>(flat, first) angle = Mul(pixel, pi)
            wave = Cos(angle) logits = Mul(wave, signs)
        }""",
        first=np.array([0]),
        pi=np.array(np.pi, np.float32),
        signs=np.array([1, -1], np.float32),
    )
    settings = {"input_size": [3, 8, 8], "crop_pct": 1, "mean": [0] * 3, "std": [1 / 255] * 3}
    config = {"architecture": "parity", "num_classes": 2, "pretrained_cfg": settings}
    (tmp_path / "m" / "config.json").write_text(json.dumps(config))
    candidates, report = compile_report("m", "--samples", photo_folder(tmp_path / "samples", 40))
    assert "so photos are decoded exactly" in " ".join(report["notes"])
    assert manifest_of("m.haizen")["model"]["task"]["image"]["fast"] is False
    assert candidates["onnxruntime float32"]["agreed"] == 40


def test_batch_sizes_and_shapes_make_buckets_and_other_shapes_still_work(tmp_path):
    model = save_graph(tmp_path / "m.onnx", "(float[N, L] x) => (float[N, L] y) { y = Neg(x) }")
    (tmp_path / "shapes.json").write_text('[{"x": [1, 3]}, {"x": [1, 5]}]')
    report = succeed("compile", model, "--batch-sizes", "1,4", "--input-shapes", "shapes.json").stdout
    assert "Buckets: [1, 3]; [4, 3]; [1, 5]; [4, 5]." in report
    with serve("m.haizen") as server:
        for shape in ((1, 3), (3, 3), (4, 5), (9, 5), (2, 4)):
            x = np.arange(np.prod(shape)).reshape(shape)
            assert server.answer(json=x.tolist()) == {"outputs": {"y": (-x).tolist()}}


def test_text_is_padded_to_its_bucket_without_changing_answers(tmp_path):
    model = tiny_text_classifier(tmp_path / "m")
    (tmp_path / "x.json").write_text(json.dumps(["good", "bad " * 5, "the good film " * 4, "bad " * 30]))
    shapes = '[{"input_ids": [1, 8]}, {"input_ids": [1, 16]}]'
    (plain,), (bucketed,) = (
        predictions(model, "x.json"),
        predictions(model, "x.json", "--input-shapes", shapes),
    )
    assert [each[0] for each in bucketed["predictions"]] == [
        pytest.approx(each[0]) for each in plain["predictions"]
    ]


@pytest.mark.parametrize(
    "content",
    [
        b'{"x": [1, 3]}',
        '{\r\n"x": [1, 3]\r\n}\r\n'.encode("utf-8-sig"),
        '{"x": [1, 3]}'.encode("utf-16"),
        b"{'x': (1, 3),}",
        b'[{"name": "x", "shape": [1, 3]}]',
    ],
)
def test_input_shapes_as_people_write_them(tmp_path, content):
    (tmp_path / "shapes.json").write_bytes(content)
    assert read_input_shapes("shapes.json") == [{"x": (1, 3)}]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--input-shapes", '{"z": [1, 2]}'], "names 'z', but the model takes 'x'"),
        (["--input-shapes", '{"x": [1, 3]}'], "gives [1, 3] for the input 'x' (float32 [1, 2])"),
        (["--input-shapes", '{"x": [1, -1]}'], "whole numbers from 1"),
        (["--input-shapes", "{x"], "not valid JSON"),
        (["--batch-sizes", "1,2"], "--batch-sizes 2 does not fit"),
        (["--samples", "m.onnx"], "no usable sample: m.onnx"),
    ],
)
def test_options_that_do_not_fit_the_model(tmp_path, flags, cause):
    model = save_graph(tmp_path / "m.onnx", "(float[1, 2] x) => (float[1, 2] y) { y = Neg(x) }")
    assert cause in error_line("compile", model, *flags)
    assert not (tmp_path / "m.haizen").exists()


def test_an_operator_that_no_engine_knows(tmp_path):
    model = save_graph(
        tmp_path / "m.onnx", "(float[N] x) => (float[N] y) { y = my.Magic(x) }", '"" : 17, "my" : 1'
    )
    assert "Magic" in error_line("compile", model)


def test_weights_in_a_file_beside_the_graph(tmp_path):
    graph = "(float[N, 1] x) => (float[N, 900] y) { y = MatMul(x, w) }"
    model = save_graph(tmp_path / "m.onnx", graph, w=np.full((1, 900), 3, np.float32))
    onnx.save(onnx.load(model), model, save_as_external_data=True, location="m.data")
    (tmp_path / "x.json").write_text("[[2]]")
    assert predictions(model, "x.json") == [{"outputs": {"y": [[6] * 900]}}]
    (tmp_path / "m.data").write_bytes(np.full(900, 4, np.float32).tobytes())
    assert predictions(model, "x.json") == [{"outputs": {"y": [[8] * 900]}}]
    (tmp_path / "m.data").unlink()
    assert "'m.data', which is not beside it" in error_line("compile", model)


def test_a_list_of_maps_is_served_as_its_matrix(tmp_path):
    graph = """(float[N, 2] x) => (seq(map(int64, float)) p) {
        p = ai.onnx.ml.ZipMap<classlabels_int64s = [0, 1]>(x)
    }"""
    model = save_graph(tmp_path / "m.onnx", graph, '"" : 17, "ai.onnx.ml" : 1')
    (tmp_path / "x.json").write_text("[[0.25, 0.75]]")
    assert predictions(model, "x.json") == [{"outputs": {"p": [[0.25, 0.75]]}}]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda members: members.update({"graph.onnx": b"x"}), "graph.onnx does not match its checksum"),
        (lambda members: members.pop("checks.npz"), "checks.npz"),
        (lambda members: members["manifest.json"].update(format=99), "bundle format 99"),
        (lambda members: members["manifest.json"].pop("model"), "missing required field `model`"),
        (lambda members: members["manifest.json"]["files"].update({"../x": ""}), "outside the bundle"),
    ],
)
def test_a_damaged_or_newer_bundle_is_refused(classifier, change, cause):
    succeed("compile", classifier, "-o", "m.haizen")
    assert cause in error_line("serve", rewritten("m.haizen", change), "--port", 0)


def test_a_bundle_can_be_compiled_again_with_other_options(classifier, tmp_path, photo_server):
    succeed("compile", classifier, "-o", "m.haizen")
    assert "[2, 64, 64, 3]" in succeed("compile", "m.haizen", "--batch-sizes", "1,2", "-o", "n.haizen").stdout
    (tmp_path / "a.jpg").write_bytes(saved(picture()))
    expected = photo_server.answer(saved(picture()))[0]
    assert predictions("n.haizen", "a.jpg")[0][0] == pytest.approx(expected, abs=1e-5)


def test_samples_leave_the_cache_only_when_asked_for(tmp_path):
    env = with_engines(tmp_path, "Rounding") | {"ROUNDING": "0.001"}
    source = [doubler(tmp_path / "m.onnx"), "--samples", tensor_samples(tmp_path / "s.jsonl")]

    def held(*arguments):
        report = succeed("compile", *arguments, env=env).stdout
        count = sum(
            check.is_sample for check in read_checks(zipfile.ZipFile(arguments[-1]).extract("checks.npz"))
        )
        assert f"holds {count or 'none'} of your samples" in report
        return count

    assert held(*source, "--keep-samples", "-o", "kept.haizen") == 32
    assert held(*source, "-o", "plain.haizen") == held("kept.haizen", "-o", "copy.haizen") == 0
    (tmp_path / "x.json").write_text("[[1, 2]]")
    assert predictions("copy.haizen", "x.json", env=env)[0]["outputs"]["y"] == [
        pytest.approx([2, 4], rel=0.01)
    ]
    succeed("image", "kept.haizen", "-o", "context", env=env)
    (copied,) = (tmp_path / "context").rglob("*.haizen")
    assert not any(check.is_sample for check in read_checks(zipfile.ZipFile(copied).extract("checks.npz")))


def test_a_stricter_agreement_is_written_into_the_bundle(tmp_path):
    env = with_engines(tmp_path, "Rounding") | {"ROUNDING": "0.001"}
    succeed(
        "compile", doubler(tmp_path / "m.onnx"), "--samples", tensor_samples(tmp_path / "s.jsonl"), env=env
    )

    def barely_agreeing(members):
        for each in members["manifest.json"]["plan"]["candidates"]:
            if each["outcome"] in HOLDS:
                is_rounding = (each["build"]["engine"], each["build"]["precision"]) == (
                    "rounding",
                    "bfloat16",
                )
                each.update(outcome="chosen" if is_rounding else "passed", agreed=52)

    loose = rewritten("m.haizen", barely_agreeing)
    candidates, report = compile_report(loose, "--min-agreement", 0.99, "-o", "strict.haizen", env=env)
    assert candidates["rounding bfloat16"]["outcome"] == "failed"
    assert manifest_of("strict.haizen")["plan"] == report


def test_a_bundle_beside_its_source_does_not_hide_a_newer_model(tmp_path):
    model = doubler(tmp_path / "m" / "model.onnx")
    succeed("compile", "m", "-o", "m/old.haizen")
    save_graph(model, "(float[N, 2] x) => (float[N, 2] y) { y = Mul(x, x) }")
    (tmp_path / "x.json").write_text("[[3, 4]]")
    assert predictions("m", "x.json") == [{"outputs": {"y": [[9, 16]]}}]
    model.unlink()
    assert predictions("m", "x.json") == [{"outputs": {"y": [[6, 8]]}}]


@pytest.mark.parametrize(
    ("graph", "sent", "expected"),
    [
        ("(float[N] x) => (float[N] y) { y = Relu(x) }", ["NaN", -1], ["NaN", 0]),
        ("(float[N] x) => (int64[N] y) { y = Cast<to = 7>(x) }", [1e10], [10**10]),
        ("(float[N] x) => (float[N] y) { row = Cast<to = 7>(x) y = Gather(table, row) }", [500], None),
        ("(int64[N] x) => (float[N] y) { y = Gather(table, x) }", [500], None),
    ],
)
def test_every_build_that_passes_treats_extreme_values_as_the_reference_does(tmp_path, graph, sent, expected):
    model = save_graph(tmp_path / "m.onnx", graph, table=np.ones(100, np.float32))
    candidates, _ = compile_report(model)
    (tmp_path / "x.json").write_text(json.dumps(sent))
    for name in (name for name, each in candidates.items() if each["outcome"] in HOLDS):

        def choose(members, name=name):
            members["manifest.json"]["plan"]["candidates"] = [candidates[name] | {"outcome": "chosen"}]

        finished = haizen("predict", rewritten("m.haizen", choose), "x.json")
        if expected is None:
            assert "the model refused this input" in finished.stderr
        else:
            assert json.loads(finished.stdout) == {"outputs": {"y": expected}}


def test_a_free_batch_axis_is_not_probed_with_hundreds_of_images(tmp_path):
    graph = save_graph(
        tmp_path / "m.onnx", "(float[N, 3, 224, 224] x) => (float[N, 3, 1, 1] y) { y = GlobalMaxPool(x) }"
    )
    succeed("compile", graph, "-o", "m.haizen")
    checks = read_checks(zipfile.ZipFile("m.haizen").extract("checks.npz"))
    assert {len(check.feeds["x"]) for check in checks} == {1, 3}


def test_int8_that_disagrees_is_made_again_with_its_first_convolutions_in_float32(tmp_path):
    """The second layer takes a large offset away, which an input in int8 would not survive."""
    layers = ["both", "difference", *["same"] * 13]
    steps = " ".join(f"c{n + 1} = Conv(c{n}, {name})" for n, name in enumerate(layers))
    text = f"(float[N, 2, 4, 4] c0) => (float[N, 1, 4, 4] c15) {{ {steps} }}"
    rows = {"both": [[1, 0], [0, 1]], "difference": [[1, -1]], "same": [[1]]}
    weights = {name: np.float32(each)[..., None, None] for name, each in rows.items()}
    random = np.random.default_rng(0)
    inputs = (
        random.uniform(1, 2, (1, 2, 4, 4)) * [[[[1]], [[0]]]] + random.uniform(0, 1000) for _ in range(70)
    )
    (tmp_path / "samples.jsonl").write_text("\n".join(json.dumps(row.tolist()) for row in inputs))
    candidates, report = compile_report(
        save_graph(tmp_path / "m.onnx", text, **weights), "--samples", "samples.jsonl"
    )
    assert any("made again with its first 5 convolutions in float32" in note for note in report["notes"])
    assert all(each["outcome"] in HOLDS for name, each in candidates.items() if name.endswith("int8")), report


def test_layers_whose_weights_are_unpacked_at_load_get_the_right_ones(tmp_path):
    """With several streams, OpenVINO gave such a layer wrong weights, on some loads only."""
    need("openvino" in installed_engines(), "OpenVINO is not installed")
    random, weights, steps = np.random.default_rng(0), {}, ""
    for n in range(4):
        steps += f"w{n} = DequantizeLinear<axis = 0>(q{n}, s{n}, z{n}) y{n} = Conv(x, w{n}, b{n}) "
        weights |= {
            f"q{n}": random.integers(0, 256, (64, 64, 1, 1), np.uint8),
            f"s{n}": random.uniform(0.001, 0.002, 64).astype(np.float32),
            f"z{n}": random.integers(120, 136, 64, np.uint8),
            f"b{n}": random.random(64, np.float32),
        }
    text = f"(float[N, 64, 28, 28] x) => (float[N, 64, 28, 28] y) {{ {steps} y = Sum(y0, y1, y2, y3) }}"
    graph, x = save_graph(tmp_path / "m.onnx", text, **weights), random.random((1, 64, 28, 28), np.float32)

    def answer(engine, precision, streams, shapes=None):
        engine = installed_engines()[engine]
        return engine.load(graph, precision, threads=1, streams=streams, shapes=shapes).run({"x": x})["y"]

    expected = answer("onnxruntime", "reference", 1)
    for streams in (1, 2) * 5:
        for shapes in (None, {"x": x.shape}):
            np.testing.assert_allclose(answer("openvino", "float32", streams, shapes), expected, atol=1e-3)


def test_no_vast_batch_is_made_up_for_a_graph_that_no_size_fits():
    tried = []
    specs = [TensorSpec("image", "float32", (None, 1, None, None))]
    assert tensor_probes(specs, [], lambda feeds: tried.append(feeds["image"].size)) == []
    assert 640 * 640 <= max(tried) <= 500_000


def test_a_zip_of_a_version_that_does_not_exist_is_called_corrupt(tmp_path):
    with zipfile.ZipFile(file := tmp_path / "model.zip", "w") as archive:
        archive.writestr("a", "a")
    data = bytearray(file.read_bytes())
    data[data.index(b"PK\x01\x02") + 6] = 255
    file.write_bytes(data)
    assert "truncated or corrupt zip" in error_line("serve", file, "--port", 0)
