"""fill-mask against transformers' pipeline."""

import dataclasses

import numpy as np
import onnx
import pytest
from in_process import Checked
from leads import assert_the_lead_tells_agreement
from support import library
from tiny_hub_models import tiny_text_model

from haizen import BadInput
from haizen.artifacts.locate import locate
from haizen.compiler.importers.encoders.importing import import_encoder

TEXTS = ("The capital of France is {}.", "{} isn't  Café's 東京 🙄 , it 's good")


@pytest.fixture(scope="module", params=["distilbert", "roberta", "mpnet"])
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("masks") / "model"
    settings = {"clean_up_tokenization_spaces": request.param != "distilbert"}
    return Checked(tiny_text_model(folder, request.param, "MaskedLM", tokenizer=settings))


@pytest.fixture(scope="module")
def pipeline(model):
    return library("transformers").pipeline("fill-mask", str(model.folder), device="cpu")


@pytest.fixture(scope="module")
def mask(pipeline):
    return pipeline.tokenizer.mask_token


def assert_the_same(ours, theirs):
    assert ours == [
        {
            "label": each["token_str"],
            "score": pytest.approx(each["score"], abs=1e-5),
            "token": each["token"],
            "sequence": each["sequence"],
        }
        for each in theirs
    ]


def test_it_answers_as_the_pipeline_does(model, pipeline, mask):
    assert "inputs and answers match those of transformers" in model.notes
    for text in (each.format(mask) for each in TEXTS):
        for asked in ({}, {"top_k": 12}, {"targets": ["a", " cat", "a", "zebra"]}):
            assert_the_same(model(text, **asked), pipeline(text, **asked))
    assert model.notices == {"targets": "cut to their first token"}


def test_the_vocabulary_is_scored_only_at_the_mask(model):
    graph = onnx.load(model.bundle / model.model.task_graph, load_external_data=False).graph
    assert graph.output[0].type.tensor_type.shape.dim[1].dim_value == 1
    assert model.model.rows_are_independent


def test_checks_keep_few_numbers_and_still_know_the_best_token(model, mask):
    size, task = model.task.config.vocabulary_size, model.task
    assert all(sum(map(len, each.expected.values())) < size / 5 for each in model.checks if each.expected)
    numbers = model.numbers(mask)
    kept, ranked = task.comparator.kept(numbers), numbers["logits"].argsort()
    margin = numbers["logits"][ranked[-1]] - numbers["logits"][ranked[-2]]
    assert task.prediction_features(kept) == pytest.approx({"rarity": np.log1p(ranked[-1]), "margin": margin})
    assert task.agrees(numbers, kept)
    assert task.lead(numbers, numbers) == pytest.approx(margin) == task.lead(kept, kept)
    assert task.scores(kept).max() == pytest.approx(model(mask)[0]["score"], rel=1e-4)
    assert_the_lead_tells_agreement(task, numbers)
    for token in ranked[:-1]:
        changed = {"logits": numbers["logits"] + np.float32(100) * (np.arange(size) == token)}
        assert not task.agrees(changed, kept)
        assert task.comparator.difference(changed, kept)


def test_a_long_text_is_cut_but_never_loses_its_mask(model, pipeline, mask):
    before, after = " cat" * 100, " dog" * 100
    cut = {"tokenizer_kwargs": {"truncation": True}}
    assert_the_same(model(f"a {mask}{after}"), pipeline(f"a {mask}{after}", **cut))
    for copies in (1, 10_000):
        sequence = model(before * copies + mask + after * copies, targets="a")[0]["sequence"]
        assert (sequence.count("cat"), sequence.count("dog")) == (31, 30)
        assert model.notices == {"truncated": "64 tokens"}
    kept = model(f"{before}{mask} dog", targets="a", truncation_direction="left")[0]["sequence"]
    assert (kept.count("cat"), kept.count("dog")) == (60, 1)


def test_bad_requests_are_refused(model, mask):
    for text, asked, cause in (
        ("no blank", {}, f"has no {mask}"),
        (f"{mask} and {mask}", {}, f"has {mask} 2 times"),
        (mask + " a" * 99, {"truncate": False}, "limit of 64 tokens"),
        (mask, {"targets": [""]}, "not in the model's vocabulary"),
        (mask, {"top_k": 1001}, "at most 1000"),
        (mask, {"targets": ["\ud800"]}, "targets holds half of a surrogate pair"),
        (mask, {"targets": '["a'}, "targets must be a list of strings"),
    ):
        with pytest.raises(BadInput) as refusal:
            model(text, **asked)
        assert cause in str(refusal.value)


def test_an_export_that_ends_in_a_softmax_gives_the_same_scores(model, mask):
    imported = import_encoder(locate(str(model.folder)), ())
    graph = imported.graph.graph
    graph.node.append(onnx.helper.make_node("Softmax", ["logits"], ["scores"], axis=-1))
    graph.output[0].name = "scores"
    exported, text = (
        Checked(model.folder, dataclasses.replace(imported, original=None)),
        TEXTS[0].format(mask),
    )
    assert not exported.task.config.scores_only_the_mask
    assert exported(text) == [
        each | {"score": pytest.approx(each["score"], abs=1e-5)} for each in model(text)
    ]
