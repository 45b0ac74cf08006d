"""Remember the tokens of the words that a tokenizer has seen, since most of any text is common words."""

import re

from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

# These bounds keep the table under about 10 MB.
_MOST_WORDS, _LONGEST_WORD, _MOST_TOKENS = 30_000, 32, 6
_LONGEST_TEXT = 10_000  # In a longer text, a result for each new word would take too much memory.
_PRINTABLE = re.compile("[!-~]+")


def reads_words_apart(tokenizer: Tokenizer) -> bool:
    """Whether the tokens on either side of a space are sure to be those that each side has alone.

    BERT's normalizer looks at no character beyond a space, its pre-tokenizer splits at each, and WordPiece
    sees one word at a time. That leaves the added tokens, which must not hold a space even once normalized.
    """
    return (
        type(tokenizer.normalizer) is normalizers.BertNormalizer
        and type(tokenizer.pre_tokenizer) is pre_tokenizers.BertPreTokenizer
        and type(tokenizer.model) is models.WordPiece
        and all(_PRINTABLE.fullmatch(each.content) for each in tokenizer.get_added_tokens_decoder().values())
    )


class TokenIds:
    """Gives a text's ids, without special tokens. Lanes share it with no lock, since a table only grows."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._remembers = tokenizer, reads_words_apart(tokenizer)
        self._known: dict[str, tuple[int, ...]] = {}

    def of(self, text: str) -> list[int]:
        if not self._remembers or len(text) > _LONGEST_TEXT:
            return self._tokenized([text])[0]
        known, words = self._known, text.split(" ")
        if not (unknown := list({word for word in words if word not in known})):
            return [token for word in words for token in known[word]]
        new = dict(zip(unknown, self._tokenized(unknown), strict=True))
        for word, ids in new.items():
            if len(word) <= _LONGEST_WORD and len(ids) <= _MOST_TOKENS:
                known[word] = tuple(ids)
        if len(known) > _MOST_WORDS:
            self._known = {}
        return [token for word in words for token in (new[word] if word in new else known[word])]

    def _tokenized(self, texts: list[str]) -> list[list[int]]:
        # The batch form releases the GIL.
        return [each.ids for each in self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)]
