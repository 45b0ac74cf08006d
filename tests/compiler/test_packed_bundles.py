"""A bundle whose builds pack texts, from its compile to another machine."""

import json
import zipfile

import numpy as np
import pytest
from bundle_files import manifest_of, with_engines
from support import library, predictions, succeed
from tiny_hub_models import as_a_sentence_model, tiny_text_model, without_pytorch

pytestmark = pytest.mark.slow

TEXTS = ["no", "The film was very good!", "good " * 50, "Anna lives in Paris, not in 東京.", "a film"]


def test_packing_is_checked_and_travels_with_the_bundle(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = as_a_sentence_model(tiny_text_model(tmp_path / "m", "roberta"), "cls_token")
    expected = library("sentence_transformers").SentenceTransformer(str(folder), device="cpu").encode(TEXTS)
    paths = [each["PYTHONPATH"] for each in (with_engines(tmp_path, "Leaky"), without_pytorch(tmp_path))]

    report = succeed("compile", folder, "-o", "m.haizen", env={"PYTHONPATH": ":".join(paths)}).stdout
    assert "FAILED: with its attention rewritten, " in report
    candidates = manifest_of("m.haizen")["plan"]["candidates"]
    leaky = [
        (each["build"]["graph"], each["outcome"] == "failed")
        for each in candidates
        if each["build"]["engine"] == "leaky"
    ]
    assert leaky == [("optimised.onnx", True), ("task.onnx", False)]

    (tmp_path / "samples.txt").write_text("\n".join(TEXTS))
    flags = ("--target", "rasp4b", "--samples", "samples.txt")
    assert "packed into runs of" in succeed("compile", "m.haizen", *flags, "-o", "pi.haizen").stdout
    with zipfile.ZipFile("pi.haizen") as files:
        assert b"weights.bin" in files.read("optimised.onnx")

    (tmp_path / "x.json").write_text(json.dumps(TEXTS))
    elsewhere = {"HAIZEN_HOME": str(tmp_path / "device"), "DNNL_MAX_CPU_ISA": "AVX2"}
    (found,) = predictions("pi.haizen", "x.json", env=elsewhere)
    np.testing.assert_allclose(found["predictions"], expected, atol=1e-4)
    (plan,) = (tmp_path / "device").rglob("plans/*.json")
    (chosen,) = json.loads(plan.read_text())["candidates"]
    assert chosen["build"]["packs"] and chosen["layout"]["max_batch"] > 1
