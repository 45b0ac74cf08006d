"""A text as tokens that keep their places in it, and as overlapping windows that each fit the model."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from tokenizers import Encoding

from haizen.core.errors import BadInput
from haizen.core.tensors import Array, Tensors
from haizen.tasks.common.text.encoder import TextEncoder

# This bounds the tokenizer's memory, which is hundreds of bytes for each character.
MAX_CHARACTERS = 500_000
# This bounds the model's work. It counts every window in full, so a larger overlap leaves less for the text.
MAX_TOKENS_READ = 512 * 512
LONG_BYTES = 8000  # A text of this size takes several windows, and so as long as several requests.
_USUAL_OVERLAP = 128


@dataclass(frozen=True)
class Tokenized:
    """A whole text's tokens, and the frame that each window puts around its share of them."""

    encoding: Encoding  # It has no special tokens.
    before: tuple[list[int], ...]  # The ids of the question, if there is one.
    position: int  # Where the text's tokens begin in a row.
    frame_size: int  # How many tokens of a row are special, or the question's.

    @property
    def count(self) -> int:
        return len(self.encoding)

    def offsets(self) -> Array:
        """Returns the start and end of each token, in characters of the original text."""
        return np.array(self.encoding.offsets, np.int64).reshape(-1, 2)


class WindowEncoder(TextEncoder):
    def tokenize(self, text: str, question: str | None = None) -> Tokenized:
        before = () if question is None else (self._whole(question, "question").ids,)
        frame = self.row(*before, [-1]).ids
        encoding = self._whole(text, "text" if question is None else "context")
        return Tokenized(encoding, before, frame.index(-1), len(frame) - 1)

    def window_feeds(self, tokenized: Tokenized, windows: Sequence[range]) -> Tensors:
        """Returns a row for each window. The last is padded to the length of the others."""
        ids = tokenized.encoding.ids
        return self.feeds([self.row(*tokenized.before, ids[each.start : each.stop]) for each in windows])

    def _whole(self, text: str, noun: str) -> Encoding:
        if len(text) > MAX_CHARACTERS:
            raise BadInput(f"the {noun} has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}")
        return self.tokenizer.encode_batch([text], add_special_tokens=False)[0]  # This form releases the GIL.


def usual_overlap(room: int) -> int:
    """Returns how many tokens two windows share, if each holds `room` tokens of the text."""
    return min(_USUAL_OVERLAP, room // 2)


def windows_over(tokenized: Tokenized, size: int, overlap: int | None, parameter: str) -> list[range]:
    """Returns the windows, as ranges of the text's tokens, that transformers' tokenizers would make.

    `size` includes the frame. `overlap` is the request's, if it gave one, and `parameter` is its name.
    """
    room, count = size - tokenized.frame_size, tokenized.count
    if count <= room:
        return [range(count)]
    if overlap is None:
        overlap = usual_overlap(room)
    if overlap >= room:
        raise BadInput(
            f"{parameter} is the number of tokens that two windows share, so it must be under the {room} "
            f"that one holds; got {overlap}"
        )
    starts = range(0, count - overlap, room - overlap)
    if len(starts) * size > MAX_TOKENS_READ:
        raise BadInput(
            f"the text needs {len(starts):,} windows of {size} tokens, and the limit is "
            f"{MAX_TOKENS_READ // size:,}; send it in parts, or lower {parameter}"
        )
    return [range(start, min(start + room, count)) for start in starts]


def without_spaces(text: str, start: int, end: int) -> tuple[int, int]:
    """Narrows a span to leave out the space that some tokenizers count as part of the next word."""
    part = text[start:end]
    if not part.strip():
        return start, end
    return end - len(part.lstrip()), start + len(part.rstrip())
