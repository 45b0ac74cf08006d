"""Texts, and pairs of texts, to a graph's token inputs."""

import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer

from haizen.core.errors import BadInput
from haizen.core.predictor import Signature
from haizen.core.tensors import Tensors
from haizen.serialization.progress import report_progress
from haizen.tasks.common.text.config import TOKENIZER_FILE, TextSettings
from haizen.tasks.common.text.truncation import Strategy, Truncation, shares, truncation
from haizen.tasks.common.text.words import TokenIds

# A first guess at how much of a long text fills the model, and the most that is added to it at a time.
_CHARACTERS_A_TOKEN = 6
_LARGEST_STEP = 100_000
_PLACEHOLDERS = (2**31 - 2, 2**31 - 1)  # No vocabulary reaches these ids.


class Row(NamedTuple):
    """One whole input for the model, with its special tokens."""

    ids: list[int]
    type_ids: list[int]


class _Tokens(NamedTuple):
    ids: list[int]  # These may be only one end of the text's tokens, but are then more than the model reads.
    total: int  # How many tokens the whole text has. It is an estimate if only one end was read.


class TextEncoder:
    """It is thread-safe, since a request's settings never reach the tokenizer, which all lanes share."""

    def __init__(self, settings: TextSettings, graph: Signature, folder: Path) -> None:
        os.environ["TOKENIZERS_PARALLELISM"] = "false"  # The lanes already fill the cores.
        self._settings = settings
        self._inputs = graph.inputs
        # It neither pads nor truncates. Callers may use it, but must not change its settings.
        self.tokenizer = Tokenizer.from_file(str(folder / TOKENIZER_FILE))
        self.tokenizer.no_padding()
        self.tokenizer.no_truncation()
        self._token_ids = TokenIds(self.tokenizer)
        self._single = self._template(1)
        fillers = {spec.name: settings.pad_id if spec.name == "input_ids" else 0 for spec in graph.inputs}
        # Without a mask the model would read the padding as text.
        self.padding = fillers if "attention_mask" in fillers else None

    def encode(
        self, text: str, parameters: Mapping[str, Any], notices: dict[str, str], prefix: str | None = None
    ) -> Tensors:
        """Returns one row. `prefix` replaces the settings' own, and is cut like the rest of the text."""
        rule, room = truncation(parameters), self._room(self._single, 1)
        ids = self._read(self._prefixed(text, prefix), rule).ids
        if len(ids) > room:
            rule.report("the text", self._settings.max_tokens, notices)
            ids = rule.cut(ids, room)
        return self.feeds([self.row(ids)])

    def encode_pairs(
        self,
        pairs: Sequence[tuple[str, str]],
        parameters: Mapping[str, Any],
        notices: dict[str, str],
        strategy: Strategy = "longest_first",
        prefix: str | None = None,
        max_second_tokens: int | None = None,
    ) -> Tensors:
        """Returns a row for each pair, padded to the longest. `prefix` goes before each first text.

        Each second text is cut to `max_second_tokens` beforehand, even if the request forbids truncation.
        """
        rule, room, limit = truncation(parameters), self._room(self._pair, 2), self._settings.max_tokens
        # Pairs often share their first text, which is then tokenized once.
        read_first = functools.lru_cache(1)(lambda text: self._read(self._prefixed(text, prefix), rule))
        rows = []
        for position, (text, text_pair) in enumerate(pairs):
            report_progress()
            first, second = read_first(text), self._read(text_pair, rule)
            if max_second_tokens is not None and len(second.ids) > max_second_tokens:
                second = _Tokens(rule.cut(second.ids, max_second_tokens), max_second_tokens)
                notices.setdefault("truncated", f"{max_second_tokens} tokens")
            kept = len(first.ids), len(second.ids)
            if sum(kept) > room:
                subject = f"pair {position}" if len(pairs) > 1 else "the pair"
                rule.report(subject, limit, notices)
                kept = shares(first.total, second.total, room, strategy)
                if strategy == "only_first" and kept[0] < 1:
                    raise BadInput(f"the second text of {subject} alone fills the model's {limit} tokens")
            rows.append(self.row(rule.cut(first.ids, kept[0]), rule.cut(second.ids, kept[1])))
        return self.feeds(rows)

    def row(self, *texts: list[int]) -> Row:
        """Puts the model's special tokens around the ids of one text or of a pair."""
        ids: list[int] = []
        type_ids: list[int] = []
        for token, type_id in self._pair if texts[1:] else self._single:
            part = texts[token - _PLACEHOLDERS[0]] if token in _PLACEHOLDERS else [token]
            ids += part
            type_ids += [type_id] * len(part)
        if not ids:
            raise BadInput("the text has no tokens")
        return Row(ids, type_ids)

    def feeds(self, rows: Sequence[Row]) -> Tensors:
        """Returns the graph's inputs for the rows, padded on the right to the longest."""
        shape = len(rows), max([len(row.ids) for row in rows])
        feeds = {}
        for spec in self._inputs:
            feeds[spec.name] = array = np.zeros(shape, spec.dtype)
            for position, (ids, type_ids) in enumerate(rows):
                if spec.name == "input_ids":
                    array[position] = ids + [self._settings.pad_id] * (shape[1] - len(ids))
                elif spec.name == "attention_mask":
                    array[position, : len(ids)] = 1
                elif self._settings.has_token_types and any(type_ids):
                    array[position, : len(ids)] = type_ids
        return feeds

    @functools.cached_property
    def _pair(self) -> list[tuple[int, int]]:
        return self._template(2)

    def _template(self, count: int) -> list[tuple[int, int]]:
        """Returns the id and the type of each token in an input of `count` texts, each a placeholder.

        The library could join the texts itself, but it also joins every cut-off part of one text with every
        cut-off part of the other.
        """
        texts = [self.tokenizer.encode("", add_special_tokens=False) for _ in range(count)]
        for position, text in enumerate(texts):
            text.pad(1, pad_id=_PLACEHOLDERS[position], pad_type_id=position)
        joined = self.tokenizer.post_process(texts[0], texts[1] if texts[1:] else None)
        return list(zip(joined.ids, joined.type_ids, strict=True))

    def _room(self, template: Sequence[tuple[int, int]], count: int) -> int:
        return max(self._settings.max_tokens - len(template) + count, 0)

    def _prefixed(self, text: str, prefix: str | None) -> str:
        return (self._settings.prefix if prefix is None else prefix) + text

    def _read(self, text: str, rule: Truncation) -> _Tokens:
        """Tokenizes only as much of a long text as the model reads, since each character costs hundreds of
        bytes.

        Cutting a text can change the tokens near the cut. So the part grows until two cuts that lie far apart
        both overflow and keep the same tokens.
        """
        limit = self._settings.max_tokens
        size, before = max(_CHARACTERS_A_TOKEN * limit, 1000), None
        while 2 * size < len(text) or (before is not None and size < len(text)):
            part = _end_of(text, size) if rule.keeps_the_end else text[:size]
            ids = self._ids(part)
            kept = rule.cut(ids, limit) if len(ids) > limit else []
            if kept and kept == before:
                return _Tokens(ids, len(ids) * len(text) // len(part))
            # Each part is read from its start, so equal steps through a long text would take quadratic time.
            if before:  # Two cuts kept different tokens.
                size = 2 * len(part) + 1
            elif not kept and size >= _LARGEST_STEP:
                size = self._size_with_more_tokens(text, len(part), rule)
            else:
                size = len(part) + min(size, _LARGEST_STEP) + 1
            before = kept
        ids = self._ids(text)
        return _Tokens(ids, len(ids))

    def _size_with_more_tokens(self, text: str, size: int, rule: Truncation) -> int:
        """Returns how far a part of that size must grow to gain about as many tokens as the model reads.

        It counts them in separate pieces, so that a long stretch with few tokens is passed only once.
        """
        found = 0
        while found <= self._settings.max_tokens and size < len(text):
            end = len(text) - size if rule.keeps_the_end else size + _LARGEST_STEP
            found += len(self._ids(text[max(end - _LARGEST_STEP, 0) : end]))
            size += _LARGEST_STEP
        return size

    def _ids(self, text: str) -> list[int]:
        return self._token_ids.of(text.lower() if self._settings.lowercase else text)


def _end_of(text: str, size: int) -> str:
    """Returns at least the last `size` characters, from the start of a word if that is near.

    A word is split into tokens from its start, so even a long word's last tokens depend on where it starts.
    """
    start = len(text) - size
    earliest = max(start - _LARGEST_STEP, 0)
    before_the_word = text[earliest:start].rpartition(" ")[0].rstrip()
    return text[earliest + len(before_the_word) :]
