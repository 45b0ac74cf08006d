"""Text as people send it."""

import base64
import json

import numpy as np
import pytest
from models import tiny_text_classifier
from support import message_of, serve
from tokenizers import BertWordPieceTokenizer, ByteLevelBPETokenizer, SentencePieceUnigramTokenizer

import haizen
from haizen.core import notices
from haizen.core.predictor import Signature
from haizen.core.tensors import TensorSpec
from haizen.tasks.common.text.config import TextSettings
from haizen.tasks.common.text.encoder import TextEncoder

TEXT = "The café was good good bad"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_text_classifier(tmp_path_factory.mktemp("text"))


@pytest.fixture(scope="module")
def server(model):
    with serve(model) as running:
        yield running


@pytest.mark.parametrize(
    ("body", "content_type"),
    [
        (TEXT.encode(), "application/x-www-form-urlencoded"),
        (TEXT.encode("utf-8-sig") + b"\r\n", "text/plain"),
        (TEXT.encode("utf-16"), "application/octet-stream"),
        (TEXT.encode("latin-1"), "text/plain; charset=ISO-8859-1"),
        (json.dumps(TEXT), "application/json"),
        (json.dumps({"text": TEXT}), "application/x-www-form-urlencoded"),
        (json.dumps({"text": TEXT}).encode("utf-16"), "application/octet-stream"),
        (json.dumps({"inputs": TEXT}), "application/json"),
        (json.dumps({"b64": base64.b64encode(TEXT.encode()).decode()}), "application/json"),
    ],
)
def test_every_form_gets_the_same_answer(server, body, content_type):
    answer = server.answer(body, headers={"Content-Type": content_type})
    assert answer == server.answer(TEXT)
    assert [each["label"] for each in answer] == ["glad", "sad"]


def test_text_that_only_looks_like_json_is_text(server):
    assert server.answer("[sic] bad")[0]["label"] == "sad"
    assert (
        server.answer('{"text": "good"} bad bad', headers={"Content-Type": "text/plain"})[0]["label"] == "sad"
    )


def test_texts_of_different_lengths_keep_their_own_answers(server):
    texts = ["good", "bad film " * 9, "the good film was good", "bad"]
    found = server.answer(json={"instances": texts})["predictions"]
    assert [answer[0] for answer in found] == [pytest.approx(server.answer(text)[0]) for text in texts]


def test_cutting_a_long_text_is_said(server):
    assert "x-haizen-truncated" not in server.post("bad " * 40).headers
    response = server.post("bad " * 40 + "good " * 99)
    assert (response.headers["x-haizen-truncated"], response.json()[0]["label"]) == ("40 tokens", "sad")


def test_the_notice_says_which_instances_were_cut(server):
    long = "bad " * 41
    response = server.post(json={"instances": [long, "good", long, long, long, "good", long]})
    assert response.headers["x-haizen-truncated"] == "40 tokens; instances=0,2-4,6"
    cut = [bool(each) for each in notices.split({"truncated": response.headers["x-haizen-truncated"]}, 7)]
    assert cut == [True, False, True, True, True, False, True]


def test_a_loaded_model_warns_of_cut_text(model):
    with pytest.warns(UserWarning, match="was cut to 40 tokens; instances=1$"):
        haizen.load(model).batch(["good", "bad " * 41])


@pytest.mark.parametrize("kind", ["WordPiece", "BPE", "Unigram"])
def test_the_part_of_a_long_text_that_is_read_gives_the_tokens_of_the_whole(tmp_path, kind):
    random = np.random.default_rng(0)

    def text(length, letters="aab c中ΣΣ,"):
        return "".join(random.choice(list(letters), length))

    implementation = {
        "WordPiece": BertWordPieceTokenizer,
        "BPE": ByteLevelBPETokenizer,
        "Unigram": SentencePieceUnigramTokenizer,
    }[kind]()
    unknown = {"special_tokens": ["<unk>"], "unk_token": "<unk>"} if kind == "Unigram" else {}
    implementation.train_from_iterator([text(5000)], vocab_size=400, show_progress=False, **unknown)
    implementation.save(str(tmp_path / "tokenizer.json"))
    implementation.enable_truncation(32)
    graph = Signature("graph", "tensors", "tensors", (TensorSpec("input_ids", "int64", (None, None)),))
    encoder = TextEncoder(TextSettings(32), graph, tmp_path)
    texts = [text(length, letters) for length in (900, 2100, 9000) for letters in ("aab c中ΣΣ,", "aab", "a")]
    for each in texts + [" " * blanks + text(9000) for blanks in (960, 990, 1990, 20_000)]:
        whole, said = implementation.encode(each), {}
        assert encoder.encode(each, {}, said)["input_ids"].tolist() == [whole.ids]
        assert bool(said) == bool(whole.overflowing)


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b" \n", 400, "empty"),
        (b"\xff\xd8\xff\xe0", 400, "not valid utf-8"),
        ("good".encode("utf-16-le"), 400, "NUL"),
        (b'{"text": "good"', 400, "not valid JSON"),
        (b'{"text": "\xed\xa0\x80"}', 400, "not valid"),
        (b'{"text": "good", "text_pair": 5}', 400, "text_pair must be a string"),
        (b'{"text": "good", "context": "bad"}', 400, "context"),
        (b'{"instances": ["good", 5]}', 400, "instance 1"),
        (b"a" * 1_000_001, 413, "limit is 1,000,000"),
    ],
    ids=range(9),
)
def test_bad_text(server, body, status, cause):
    assert cause in message_of(server.post(body), status)


def test_a_field_beside_a_file_is_not_classified(server):
    assert server.answer(files={"file": b"good"}, data={"id": "bad"}) == server.answer("good")
