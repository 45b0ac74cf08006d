"""tag-text against transformers' pipeline, and its grouping where the pipeline is no guide."""

import numpy as np
import pytest
from in_process import Checked
from leads import assert_the_lead_tells_agreement
from support import library
from tiny_hub_models import tiny_text_model

from haizen import BadInput
from haizen.tasks.tag_text.entities import STRATEGIES, Grouping
from haizen.tasks.tag_text.scheme import Scheme

pytestmark = pytest.mark.filterwarnings("ignore:Tokenizer does not support real words")
LABELS = ("O", "B-PER", "I-PER", "B-LOC", "I-LOC")
TEXTS = ("Anna  lives in Paris, not Zürich.", " İé 🙄 東京 Café\tcat's [SEP] ﬁ\n", "")
LONG = "Anna lives in Paris and works in London where the cat is good " * 14


@pytest.fixture(scope="module", params=["bert", "roberta", "xlm-roberta"])
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tags") / "model"
    return Checked(tiny_text_model(folder, request.param, "TokenClassification", labels=LABELS))


@pytest.fixture(scope="module")
def pipeline(model):
    return library("transformers").pipeline("token-classification", str(model.folder), device="cpu")


def assert_the_same(text, ours, theirs):
    assert [each["label"] for each in ours] == [e.get("entity_group") or e["entity"] for e in theirs]
    assert [each["score"] for each in ours] == pytest.approx([each["score"] for each in theirs], abs=1e-4)
    for found, wanted in zip(ours, theirs, strict=True):
        whole = text[wanted["start"] : wanted["end"]]
        assert found["text"] == text[found["start"] : found["end"]] == (whole.strip() or whole)
        assert wanted["start"] <= found["start"] <= found["end"] <= wanted["end"]


def test_the_compile_compares_it_with_the_pipeline(model):
    assert "inputs and answers match those of transformers on 5 texts" in model.notes
    assert model.model.rows_are_independent


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_it_groups_as_the_pipeline_does(model, pipeline, strategy):
    for text in TEXTS:
        for ignored in (None, [], ["PER", "B-PER"]):
            asked = {"aggregation_strategy": strategy, "ignore_labels": ignored}
            assert_the_same(text, model(text, **asked), pipeline(text, **asked))


def test_a_model_whose_config_names_another_padding_id_passes_that_check(tmp_path):
    folder = tiny_text_model(tmp_path / "model", "bert", "TokenClassification", pad_token_id=7)
    assert "match those of transformers on 5 texts" in Checked(folder).notes


def test_the_default_is_simple_and_parameters_may_be_text(model):
    text = TEXTS[0]
    assert model(text) == model(text, aggregation_strategy="SIMPLE", ignore_labels=["O"]) != []
    assert model(text, ignore_labels="O,PER") == model(text, ignore_labels='["O", "PER"]')
    assert model(text, ignore_labels="") == model(text, ignore_labels=[])


def test_every_token_of_a_long_text_is_tagged_once(model, pipeline):
    count = len(pipeline.tokenizer.tokenize(LONG))
    for stride in (None, 0, 40):
        tokens = model(LONG, aggregation_strategy="none", ignore_labels=[], stride=stride)
        assert len(tokens) == count > 128
        assert "".join(each["text"].strip() for each in tokens) == LONG.replace(" ", "")
        assert model.notices == {}


def test_bad_requests_are_refused(model):
    for text, asked, cause in (
        (LONG, {"stride": 62}, "under the 62"),
        ("a " * 5000, {"stride": 61}, "windows of 64 tokens, and the limit is 4,096"),
        ("a" * 500_001, {}, "the limit is 500,000"),
        ("a", {"aggregation_strategy": "best"}, "none, simple, first"),
        ("a", {"ignore_labels": [1]}, "list of strings"),
    ):
        with pytest.raises(BadInput, match=cause):
            model(text, **asked)


def test_agreement_is_on_the_labels_of_the_texts_own_tokens(model, pipeline):
    numbers = model.numbers(TEXTS[0])
    assert len(numbers["logits"]) == len(pipeline.tokenizer.tokenize(TEXTS[0]))
    changed = numbers["logits"].copy()
    changed[2] *= -1
    assert model.task.agrees({"logits": numbers["logits"] * 2}, numbers)
    assert not model.task.agrees({"logits": changed}, numbers)
    assert_the_lead_tells_agreement(model.task, numbers)
    assert not model.task.comparator.has_an_answer({"logits": np.eye(5)[[0, 0]]})
    assert 0 < model.task.prediction_features(numbers)["tagged share"] <= 1


def grouped(*rows, step=0, continuing=(), scores=None):
    """Groups windows of labels, `step` tokens apart, in which each token is one character."""
    rows = [row.split() for row in rows]
    labels = list(dict.fromkeys(label for row in rows for label in row))
    windows = [range(step * number, step * number + len(row)) for number, row in enumerate(rows)]
    tokens = np.arange(windows[-1].stop)
    offsets, continues = np.stack([tokens, tokens + 1], axis=1), np.isin(tokens, continuing)
    grouping = Grouping(labels, Scheme(labels), "simple", {"O"}, offsets, continues, windows)
    parts = [np.eye(len(labels))[list(map(labels.index, row))] for row in rows]
    found = grouping.entities(np.concatenate([part * (scores or [1] * 9)[n] for n, part in enumerate(parts)]))
    return [(each.label, each.start, each.end, *[each.score] * bool(scores)) for each in found]


@pytest.mark.parametrize(
    "labels",
    [
        "B-PER I-PER I-PER B-PER O",
        "B-PER I-PER L-PER U-PER O",
        "B-PER I-PER E-PER S-PER O",
        "B-PER M-PER E-PER I-PER O",
        "B_PER I_PER I_PER B_PER O",
        "b-PER i-PER i-PER b-PER O",
        "PER-B PER-I PER-I PER-B O",
    ],
)
def test_each_scheme_keeps_neighbouring_entities_apart(labels):
    assert grouped(labels) == [("PER", 0, 3), ("PER", 3, 4)]


def test_labels_without_marks():
    assert grouped("E-MAIL E-MAIL O WORK-OF-ART") == [("E-MAIL", 0, 2), ("WORK-OF-ART", 3, 4)]
    assert grouped("NOUN NOUN NOUN VERB", continuing=[1]) == [("NOUN", 0, 2), ("NOUN", 2, 3), ("VERB", 3, 4)]
    assert grouped("B I B O") == [("ENTITY", 0, 2), ("ENTITY", 2, 3)]


def test_an_entity_at_a_windows_edge_is_found_once_and_whole():
    assert grouped("O O O B-X I-X", "O B-X I-X I-X O", step=2) == [("X", 3, 6)]
    assert grouped("O O B-X", "I-X I-X I-X", "I-X O O", step=3) == [("X", 2, 7)]  # No window holds it.
    assert grouped("O O O O", "B-X O O O", step=2, continuing=[2]) == []  # It is the end of a word.


def test_of_two_windows_the_surer_gives_the_label_as_in_the_pipeline():
    assert grouped("O O O B-X O O", "O B-Y O O O O", step=2, scores=[0.6, 0.9]) == [("Y", 3, 4, 0.9)]
