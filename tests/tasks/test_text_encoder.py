"""The encoder gives the tokens that the tokenizers library gives, without reading all of a long text."""

import itertools

import numpy as np
import pytest
from tokenizers import (
    BertWordPieceTokenizer,
    ByteLevelBPETokenizer,
    SentencePieceUnigramTokenizer,
    Tokenizer,
    processors,
)

from haizen.core.errors import BadInput
from haizen.core.predictor import Signature
from haizen.core.tensors import TensorSpec
from haizen.tasks.common.text import encoder as encoding
from haizen.tasks.common.text.config import TOKEN_INPUTS, TextSettings
from haizen.tasks.common.text.encoder import TextEncoder

GRAPH = Signature(
    "graph", "tensors", "tensors", tuple(TensorSpec(name, "int64", (None, None)) for name in TOKEN_INPUTS)
)
LIMIT = 32
KINDS = {
    "WordPiece": (BertWordPieceTokenizer, processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))),
    "BPE": (ByteLevelBPETokenizer, processors.RobertaProcessing(("</s>", 2), ("<s>", 0))),
    "Unigram": (SentencePieceUnigramTokenizer, None),
}


def text(length, letters="aab c中ΣΣ,"):
    return "".join(np.random.default_rng(length).choice(list(letters), length))


@pytest.fixture(scope="module", params=KINDS)
def folder(request, tmp_path_factory):
    kind, processor = KINDS[request.param]
    unknown = {"special_tokens": ["<unk>"], "unk_token": "<unk>"} if request.param == "Unigram" else {}
    (trained := kind()).train_from_iterator([text(5000)], vocab_size=400, show_progress=False, **unknown)
    if processor:
        trained.post_processor = processor
    trained.save(str((folder := tmp_path_factory.mktemp("tokenizer")) / "tokenizer.json"))
    return folder


def library(folder, **settings):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_truncation(LIMIT, **settings)
    tokenizer.enable_padding(pad_id=1)
    return tokenizer


def assert_same(feeds, encodings):
    for name, field in TOKEN_INPUTS.items():
        assert feeds[name].tolist() == [getattr(each, field) for each in encodings], name


def test_the_end_of_a_long_text_gives_the_tokens_of_the_whole(folder):
    encoder, theirs = TextEncoder(TextSettings(LIMIT), GRAPH, folder), library(folder, direction="left")
    texts = [text(size, letters) for size in (9, 2100, 9001) for letters in ("aab c中ΣΣ,", "aab", "a")]
    for each in texts + [text(9000) + " " * blanks for blanks in (990, 20_000)]:
        assert_same(encoder.encode(each, {"truncation_direction": "Left"}, {}), [theirs.encode(each)])


@pytest.mark.parametrize("direction", ["right", "left"])
def test_pairs_are_cut_and_padded_as_the_library_does(folder, direction):
    encoder, asked = TextEncoder(TextSettings(LIMIT, 1), GRAPH, folder), {"truncation_direction": direction}
    pairs = list(itertools.product([text(size) for size in (0, 3, 12, 20, 24, 30, 36, 400, 5000)], repeat=2))
    pairs = [pair for pair in pairs[1:] if min(map(len, pair)) < 400]
    theirs = library(folder, direction=direction).encode_batch(pairs)
    assert_same(encoder.encode_pairs(pairs, asked, {}), theirs)
    pairs = [pair for pair in pairs if len(pair[1]) <= 12]
    theirs = library(folder, direction=direction, strategy="only_first").encode_batch(pairs)
    assert_same(encoder.encode_pairs(pairs, asked, {}, "only_first"), theirs)


def test_only_a_part_of_huge_texts_is_tokenized(folder, monkeypatch):
    encoder, huge, sizes = TextEncoder(TextSettings(LIMIT), GRAPH, folder), text(1000) * 1000, []
    tokenize = encoder._ids
    monkeypatch.setattr(encoder, "_ids", lambda part: sizes.append(len(part)) or tokenize(part))
    for direction in ("left", "right"):
        feeds = encoder.encode_pairs([(huge, huge)] * 3, {"truncation_direction": direction}, said := {})
        assert (feeds["input_ids"].shape, said) == ((3, LIMIT), {"truncated": "32 tokens"})
    assert sum(sizes) < 30_000


@pytest.mark.parametrize("folder", ["WordPiece"], indirect=True)  # It makes no token of a space.
@pytest.mark.parametrize("direction", ["right", "left"])
def test_a_long_stretch_without_tokens_is_passed_in_linear_time(folder, monkeypatch, direction):
    encoder, sizes = TextEncoder(TextSettings(LIMIT), GRAPH, folder), []
    tokenize, theirs = encoder._ids, library(folder, direction=direction)
    monkeypatch.setattr(encoder, "_ids", lambda part: sizes.append(len(part)) or tokenize(part))
    monkeypatch.setattr(encoding, "_LARGEST_STEP", 1000)
    for beyond in ("b", text(30_000)):
        sizes.clear()
        whole = ("a" + " " * 30_000 + beyond)[:: 1 if direction == "right" else -1]
        assert_same(encoder.encode(whole, {"truncation_direction": direction}, {}), [theirs.encode(whole)])
        assert sum(sizes) < 110_000 and max(sizes) < 35_000


def test_a_request_chooses_the_prefix_and_may_forbid_cutting(folder):
    encoder = TextEncoder(TextSettings(LIMIT, 1, prefix="c "), GRAPH, folder)
    for prefix, whole in ((None, "c ab"), ("", "ab"), ("b ", "b ab")):
        assert_same(encoder.encode("ab", {"truncate": False}, {}, prefix), [library(folder).encode(whole)])
    with pytest.raises(BadInput, match="the text is longer than the model's limit of 32 tokens"):
        encoder.encode(text(400), {"truncate": "false"}, {})
    with pytest.raises(BadInput, match="pair 1 is longer than the model's limit of 32 tokens"):
        encoder.encode_pairs([("a", "b"), ("a", text(400))], {"truncate": False}, {})
    with pytest.raises(BadInput, match="alone fills"):
        encoder.encode_pairs([("a", text(400))], {}, {}, "only_first")
    with pytest.raises(BadInput, match="truncation_direction must be one of right, left; got 'up'"):
        encoder.encode("a", {"truncation_direction": "up"}, {})
