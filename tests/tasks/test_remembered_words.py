"""Remembering words changes no token."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st
from seeded import seeded
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers

from haizen.tasks.common.text import words
from haizen.tasks.common.text.words import TokenIds, reads_words_apart

# Some of these are spaces only to Python, some vanish, and some change with their neighbours elsewhere.
LETTERS = "abAΣ\u03c3ςİi\u0307\u0301\u0323é東京,[]\t\n\x1c\x85\xa0\u200b\u3000\ufffd\x00"
PIECES = [*LETTERS, "[SEP]", "<x>", "ab", "a b", "a" * 40, *"     "]


def bert(*added, **settings):
    vocabulary = ["[UNK]", "ab", "e", *LETTERS, *(f"##{each}" for each in LETTERS)]
    tokenizer = Tokenizer(models.WordPiece(dict(zip(vocabulary, itertools.count())), unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer(**settings)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.add_special_tokens(["[SEP]"])
    tokenizer.add_tokens(list(added))
    return tokenizer


@pytest.mark.parametrize(
    ("tokenizer", "remembers"),
    [
        (bert(AddedToken("<x>", lstrip=True, rstrip=True), AddedToken("ba", single_word=True)), True),
        (bert(lowercase=False, clean_text=False, handle_chinese_chars=False), True),
        (bert("a b"), False),
    ],
)
def test_a_text_gets_the_librarys_tokens(monkeypatch, tokenizer, remembers):
    monkeypatch.setattr(words, "_MOST_WORDS", 50)
    assert reads_words_apart(tokenizer) == remembers
    ids = TokenIds(tokenizer)

    @seeded(200)
    @given(st.lists(st.sampled_from(PIECES), max_size=20).map("".join))
    def check(text):
        assert ids.of(text) == ids.of(text) == tokenizer.encode(text, add_special_tokens=False).ids

    check()
