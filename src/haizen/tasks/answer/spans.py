"""The best spans of a context, from each token's scores as a start and as an end."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from haizen.core.tensors import Array


class Span(NamedTuple):
    score: float
    first: int  # The numbers of its first and last tokens in the context.
    last: int


def best_spans(starts: Array, ends: Array, windows: Sequence[range], longest: int, count: int) -> list[Span]:
    """Returns up to `count` spans from each window, best first. Several windows may give the same span.

    Each row of `starts` and of `ends` begins at its window's first token.
    """
    spans = [
        span
        for number in range(len(windows))
        for span in _best_in(starts[number], ends[number], windows, number, longest, count)
    ]
    return sorted(spans, key=lambda span: -span.score)


def _best_in(
    starts: Array, ends: Array, windows: Sequence[range], number: int, longest: int, count: int
) -> Iterator[Span]:
    window = windows[number]
    firsts = np.arange(len(window))[:, None]
    lasts = firsts + np.arange(min(longest, len(window)))
    is_valid = lasts < len(window)
    # A span that touches a window's edge may be only a piece of the answer. If a neighbouring window holds it
    # with text on both sides, that one judges it.
    if number > 0:
        is_valid &= (firsts > 0) | (window.start + lasts >= windows[number - 1].stop - 1)
    if number < len(windows) - 1:
        is_valid &= (lasts < len(window) - 1) | (window.start + firsts <= windows[number + 1].start)
    first, extra = np.nonzero(is_valid)
    scores = starts[first] * ends[first + extra]
    best = np.argpartition(-scores, count)[:count] if count < len(scores) else np.arange(len(scores))
    for each in np.sort(best).tolist():
        at = window.start + int(first[each])
        yield Span(float(scores[each]), at, at + int(extra[each]))
