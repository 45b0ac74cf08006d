"""answer against a search of every span in the library's logits. transformers 5 has no pipeline for it."""

import numpy as np
import pytest
from in_process import Checked
from leads import assert_the_lead_tells_agreement
from support import library
from tiny_hub_models import tiny_text_model

from haizen import BadInput
from haizen.tasks.answer.config import window_size
from haizen.tasks.answer.spans import best_spans

ASKED = {"question": "Who lives in Paris?", "context": "Anna  lives in Paris, 東京 🙄 and Zürich."}
LONG = ASKED | {"context": "Anna lives in Paris and works in London where the cat is good " * 14}


@pytest.fixture(scope="module", params=["bert", "distilbert", "roberta"])
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("spans") / "model"
    return Checked(tiny_text_model(folder, request.param, "QuestionAnswering"))


@pytest.fixture(scope="module")
def search(model):
    """Returns every span's score by its place, best first, and the score of no answer.

    Spans are ranked by their logits, and scored by the softmax of the window that has the best one.
    """
    transformers = library("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.folder)
    network = transformers.AutoModelForQuestionAnswering.from_pretrained(model.folder)

    def search(question, context, longest=15, stride=0):
        windows = {"truncation": "only_second", "stride": stride, "return_overflowing_tokens": True}
        encoded = tokenizer(question, context, padding=True, return_tensors="pt", **windows)
        outputs = network(**{name: encoded[name] for name in tokenizer.model_input_names})
        scores, empty = {}, np.inf
        for row, encoding in enumerate(encoded.encodings):
            kept = [0, *(n for n, sequence in enumerate(encoding.sequence_ids) if sequence == 1)]
            starts, ends = (each[row, kept].double().exp().tolist() for each in outputs.values())
            total = sum(starts) * sum(ends)
            empty = min(empty, starts[0] * ends[0])
            for first in range(1, len(kept)):
                for last in range(first, min(first + longest, len(kept))):
                    start, end = encoding.offsets[kept[first]][0], encoding.offsets[kept[last]][1]
                    if words := context[start:end].strip():
                        place = (at := context.index(words, start)), at + len(words)
                        scores[place] = max(scores.get(place, (0,)), (starts[first] * ends[last], total))
        ranked = sorted(scores.items(), key=lambda item: item[1], reverse=True)
        _, total = max(scores.values())
        return [(place, score / total) for place, (score, _) in ranked], empty / total

    return search


def assert_the_same(answers, expected, context):
    assert [(each["start"], each["end"]) for each in answers] == [place for place, _ in expected]
    assert [each["score"] for each in answers] == pytest.approx([score for _, score in expected], abs=1e-5)
    assert all(each["answer"] == context[each["start"] : each["end"]] for each in answers)


def test_the_compile_compares_it_with_the_library(model):
    assert "inputs and answers match those of transformers on 4 questions" in model.notes
    assert model.model.rows_are_independent


@pytest.mark.parametrize("question", [ASKED["question"], "a [SEP] cat </s> is good?"])
def test_it_gives_the_best_spans_of_the_context(model, search, question):
    asked = ASKED | {"question": question}
    for longest in (1, 3, 15):
        expected, _ = search(**asked, longest=longest)
        assert_the_same(model(asked, top_k=4, max_answer_len=longest), expected[:4], asked["context"])
    assert_the_same([model(asked)], expected[:1], asked["context"])


def test_a_long_context_is_searched_to_its_end(model, search):
    expected, _ = search(**LONG, stride=20)
    answers = model(LONG, doc_stride=20, top_k=100)
    # A window's score for a span at its edge is not used, so some of the library's spans rank lower here.
    assert_the_same(answers[:1], expected[:1], LONG["context"])
    assert all(each["score"] <= dict(expected)[each["start"], each["end"]] + 1e-5 for each in answers)
    assert len({(each["start"], each["end"]) for each in answers}) == 100
    words = model(LONG, top_k=100, max_answer_len=1)
    assert max(each["end"] for each in words) > len(LONG["context"]) - 30


def test_no_answer_competes_only_on_request(model, search):
    asked = ASKED | {"context": "Anna lives"}
    expected, empty = search(**asked)
    expected = sorted([*expected, ((0, 0), empty)], key=lambda item: -item[1])
    assert_the_same(model(asked, top_k=20, handle_impossible_answer="true"), expected, asked["context"])
    assert all(each["answer"] for each in model(asked, top_k=20))


def test_answers_can_be_widened_to_words(model):
    asked = ASKED | {"context": "zebra quokka"}
    answers = {each["answer"] for each in model(asked, top_k=50, align_to_words=True)}
    assert answers == {"zebra", "quokka", "zebra quokka"}


def test_bad_requests_are_refused(model):
    for changes, asked, cause in (
        ({"question": " cat" * 60}, {}, "the question is too long: it has 60 tokens, and may have 4"),
        ({"question": " "}, {}, "the question is empty"),
        ({"context": ""}, {}, "the context is empty"),
        ({"context": 3}, {}, "the context must be a string"),
        ({"context": "a\ud800"}, {}, "the context holds half of a surrogate pair"),
        ({"contxt": "a"}, {}, "did you mean 'context'"),
        (LONG, {"doc_stride": 60}, "doc_stride is the number of tokens"),
        ({}, {"max_seq_len": 65}, "at most the model's 64"),
        ({}, {"top_k": 101}, "at most 100"),
    ):
        with pytest.raises(BadInput, match=cause):
            model(ASKED | changes, **asked)


def test_agreement_is_on_the_best_span(model):
    numbers = model.numbers(ASKED)
    assert model.task.agrees({name: logits * 1.001 for name, logits in numbers.items()}, numbers)
    reversed_ = {name: np.where(np.isfinite(logits), -logits, logits) for name, logits in numbers.items()}
    assert not model.task.agrees(reversed_, numbers)
    assert_the_lead_tells_agreement(model.task, model.numbers(LONG))
    assert model.task.prediction_features(numbers)["score"] == pytest.approx(model(ASKED)["score"])


def test_a_piece_of_an_answer_at_a_windows_edge_does_not_win():
    starts, ends = 9 * np.eye(6)[[5, 2]], np.eye(6)[[5, 3]] * [[9], [6]]
    assert best_spans(starts, ends, 0, [range(6), range(3, 9)], 15, 1)[0][0][1:] == (5, 6)
    assert best_spans(starts, ends, 0, [range(6), range(6, 12)], 15, 1)[0][0][1:] == (
        5,
        5,
    )  # No other holds it.


def test_a_window_without_the_answer_does_not_win_by_having_no_rival():
    logits = np.array([[-9.0, 1, -9, -9], [-9, -9, 8, 6]])
    (best, other), _ = best_spans(logits, logits, 1, [range(3), range(3, 6)], 1, 1)
    assert best == (pytest.approx((1 + np.exp(-2)) ** -2), 4, 4)
    assert other == (pytest.approx(best.score * np.exp(-14)), 0, 0)


def test_only_a_context_that_does_not_fit_gets_the_windows_of_training():
    assert [window_size(512, 12, 500), window_size(512, 12, 501), window_size(512, 200, 501)] == [
        512,
        384,
        512,
    ]
