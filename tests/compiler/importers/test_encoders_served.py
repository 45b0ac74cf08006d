"""Transformer encoders from a folder to an answer, in the base install and with their library at hand."""

import json

import numpy as np
import pytest
from pictures import picture, saved
from support import error_line, library, serve
from tiny_hub_models import as_a_sentence_model, tiny_image_model, tiny_text_model, without_pytorch

from haizen.artifacts.locate import locate
from haizen.compiler.importers.detect import find_recipe
from haizen.compiler.onnx.strategy import OnnxStrategy
from haizen.core.model_spec import ModelSpec
from haizen.runtime.bundles.loading import LoadedBuild
from haizen.runtime.bundles.manifest import Layout

pytestmark = pytest.mark.slow

LABELS = ("a", "b", "c")
TEXTS = ["The film was very good!", "Anna lives in Paris, not in 東京.", "no"]


BUILT = {
    "roberta": lambda folder: tiny_text_model(folder, "roberta", "SequenceClassification", labels=LABELS),
    "sentences": lambda folder: as_a_sentence_model(tiny_text_model(folder, "mpnet", "MaskedLM")),
    "dinov2": lambda folder: tiny_image_model(folder, "dinov2", labels=LABELS, image_size=56),
}
EXPORTED = {
    "mish": lambda folder: tiny_text_model(
        folder, "bert", "SequenceClassification", labels=LABELS, hidden_act="mish", num_hidden_layers=1
    ),
    "deit": lambda folder: tiny_image_model(folder, "deit", labels=LABELS, num_hidden_layers=1),
}


@pytest.mark.parametrize("name", [*BUILT, *EXPORTED])
def test_the_library_checks_the_whole_path_where_it_is_installed(tmp_path, name):
    library("sentence_transformers")
    imported = find_recipe(locate(str((BUILT | EXPORTED)[name](tmp_path / "m")))).convert([])
    assert (imported.graph.producer_name == "pytorch") == (name in EXPORTED)
    checker = "sentence-transformers" if name == "sentences" else "transformers"
    compilation = OnnxStrategy("m", imported, [], ModelSpec(), tmp_path)
    checks = [each for each in compilation.ask_the_reference() if each.expected]
    notes = " ".join(compilation.notes)
    assert "matches PyTorch" in notes and f"inputs and answers match those of {checker}" in notes
    assert compilation.model.rows_are_independent, notes

    model, task = compilation.model, compilation.task
    build = model.build_for("onnxruntime", "float32")
    assert (build.graph, build.packs) == ("optimised.onnx", task.padding is not None), notes
    joined = LoadedBuild(tmp_path, build, Layout(max_batch=8, run_tokens=256), 1, task)
    for found, check in zip(joined.run_all([each.feeds for each in checks]), checks, strict=True):
        assert task.comparator.difference(found, check.expected) is None


def test_a_model_with_no_task_is_checked_and_keeps_transformers_names(tmp_path):
    imported = find_recipe(locate(str(tiny_text_model(tmp_path / "m")))).convert([])
    compilation = OnnxStrategy("m", imported, [], ModelSpec(), tmp_path)
    compilation.ask_the_reference()
    assert "matches PyTorch" in " ".join(compilation.notes)
    graph = compilation.model.graph
    assert [(spec.name, spec.dtype, spec.shape) for spec in (*graph.inputs, *graph.outputs)] == [
        ("input_ids", "int64", (None, None)),
        ("attention_mask", "int64", (None, None)),
        ("token_type_ids", "int64", (None, None)),
        ("last_hidden_state", "float32", (None, None, 16)),
        ("pooler_output", "float32", (None, 16)),
    ]


def test_a_model_saved_without_its_tokenizer_is_not_given_an_empty_one(tmp_path):
    (tiny_text_model(tmp_path, "bert", "SequenceClassification") / "tokenizer.json").unlink()
    imported = find_recipe(locate(str(tmp_path))).convert([])
    assert imported.task.task_name == "tensors" and "it has no tokenizer" in imported.notes[0]


def test_text_with_only_a_vocabulary_is_served_without_pytorch(tmp_path):
    folder = tiny_text_model(tmp_path / "m", "bert", "SequenceClassification", labels=LABELS)
    pipeline = library("transformers").pipeline("text-classification", str(folder), device="cpu")
    pipeline.tokenizer.backend_tokenizer.model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    with serve(folder, env=without_pytorch(tmp_path)) as server:
        answers = server.answer(json={"instances": TEXTS})["predictions"]
        assert "PyTorch" not in server.log
    found = [{"label": best["label"], "score": best["score"]} for best, *_ in answers]
    assert found == [pytest.approx(each, abs=1e-4) for each in pipeline(TEXTS)]


def test_a_vit_is_served_without_pytorch(tmp_path):
    folder, photo = tiny_image_model(tmp_path / "m", labels=LABELS), picture(90, 60)
    expected = library("transformers").pipeline("image-classification", str(folder), device="cpu")(photo)
    with serve(folder, env=without_pytorch(tmp_path)) as server:
        found = server.answer(saved(photo, "PNG"))
    assert [each["label"] for each in found] == [each["label"] for each in expected]
    np.testing.assert_allclose(*([each["score"] for each in one] for one in (found, expected)), atol=5e-3)


@pytest.mark.parametrize(
    ("file", "setting"),
    [("config.json", {"hidden_act": "mish"}), ("tokenizer_config.json", {"tokenizer_class": "OwnTokenizer"})],
)
def test_what_only_pytorch_can_do_is_named_with_the_extra(tmp_path, file, setting):
    path = tiny_text_model(tmp_path / "m", "bert", "SequenceClassification") / file
    path.write_text(json.dumps(json.loads(path.read_text()) | setting))
    line = error_line("compile", path.parent, "-o", tmp_path / "m.haizen", env=without_pytorch(tmp_path))
    assert f"`{next(iter(setting))}`" in line and 'pip install ".[torch]"' in line
