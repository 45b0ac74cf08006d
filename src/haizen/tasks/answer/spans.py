"""The best spans of a context, from each token's scores as a start and as an end."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from haizen.core.tensors import Array
from haizen.tasks.common.classes.scores import log_totals


class Span(NamedTuple):
    score: float
    first: int  # The numbers of its first and last tokens in the context.
    last: int


def best_spans(
    starts: Array, ends: Array, position: int, windows: Sequence[range], longest: int, count: int
) -> tuple[list[Span], float]:
    """Returns up to `count` spans from each window, best first, and the score of no answer.

    `starts` and `ends` have a row of logits for each window, whose tokens begin at `position`. Several
    windows may give the same span.

    Windows compete by their logits, as in SQuAD's evaluation, since a softmax makes even a window without the
    answer sure of its best span. Every score is a share of the softmax in the winning window.
    """
    totals = log_totals(starts) + log_totals(ends)
    found = [
        (span, number)
        for number in range(len(windows))
        for span in _best_in(
            starts[number, position:], ends[number, position:], windows, number, longest, count
        )
    ]
    found.sort(key=lambda each: -each[0].score)
    total = float(totals[found[0][1]])
    # The context has no answer only as far as every window says so.
    empty = math.exp(float((starts[:, 0] + ends[:, 0]).min()) - total)
    return [span._replace(score=min(math.exp(span.score - total), 1.0)) for span, _ in found], empty


def span_logits(starts: Array, ends: Array, longest: int) -> Array:
    """Returns the sum of two logits for each span in any row, as one flat array."""
    padded = np.pad(ends, ((0, 0), (0, longest - 1)), constant_values=-np.inf)
    return np.asarray(starts[..., None] + sliding_window_view(padded, longest, axis=1)).reshape(-1)


def _best_in(
    starts: Array, ends: Array, windows: Sequence[range], number: int, longest: int, count: int
) -> Iterator[Span]:
    """Yields one window's best spans, each scored by the sum of its two logits."""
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
    scores = starts[first].astype(np.float64) + ends[first + extra]
    best = np.argpartition(-scores, count)[:count] if count < len(scores) else np.arange(len(scores))
    for each in np.sort(best).tolist():
        at = window.start + int(first[each])
        yield Span(float(scores[each]), at, at + int(extra[each]))
