"""From each token's scores to entities, as transformers' token-classification pipeline groups them."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from haizen.core.tensors import Array
from haizen.tasks.tag_text.scheme import OUTSIDE, Scheme

Strategy = Literal["none", "simple", "first", "average", "max"]
STRATEGIES: tuple[Strategy, ...] = ("none", "simple", "first", "average", "max")


class Entity(NamedTuple):
    label: str
    score: float
    start: int  # In characters.
    end: int
    tokens: range


@dataclass(frozen=True)
class Grouping:
    """One text's tokens, and how a request wants them grouped."""

    labels: Sequence[str]
    scheme: Scheme
    strategy: Strategy
    ignored: Collection[str]
    offsets: Array
    continues_a_word: Array  # For each token, whether it belongs to the same word as the one before it.
    windows: Sequence[range]

    def entities(self, scores: Array) -> list[Entity]:
        """`scores` has a row for each token of each window, so tokens that windows share have several."""
        if not len(scores):
            return []
        if len(self.windows) == 1:
            return self._found_in(scores, 0)
        parts = np.split(scores, np.cumsum([len(window) for window in self.windows[:-1]]))
        stitched = self._found_in(self._stitched(parts), 0)
        # If the groups cover the whole text, choosing between those of two windows would leave holes.
        if self.strategy == "none" or OUTSIDE not in self.ignored or OUTSIDE not in self.labels:
            return stitched
        seen = [
            entity
            for window, part in zip(self.windows, parts, strict=True)
            for entity in self._found_in(part, window.start)
            if not self._has_a_cut_word(entity, window)
        ]
        return _without_overlaps(seen, stitched)

    def _stitched(self, parts: Sequence[Array]) -> Array:
        """Returns each token's scores from the window that has the most text on both sides of it."""
        middles = [(one.stop + other.start) // 2 for one, other in itertools.pairwise(self.windows)]
        shares = itertools.pairwise([0, *middles, self.windows[-1].stop])
        return np.concatenate(
            [
                part[start - window.start : stop - window.start]
                for part, window, (start, stop) in zip(parts, self.windows, shares, strict=True)
            ]
        )

    def _has_a_cut_word(self, entity: Entity, window: range) -> bool:
        edges = {entity.tokens.start, entity.tokens.stop} & {window.start, window.stop}
        return any(self.continues_a_word[edge] for edge in edges - {0, len(self.offsets)})

    def _found_in(self, scores: Array, first: int) -> list[Entity]:
        """Returns the entities among consecutive tokens, the first of which has the number `first`."""
        continues = self.continues_a_word[first : first + len(scores)]
        units, unit_scores = _units(scores, continues, self.strategy)
        labels, best = unit_scores.argmax(axis=1), unit_scores.max(axis=1)
        if self.strategy == "none":
            names, groups = self.labels, units
        else:
            names, groups = self.scheme.kinds, self.scheme.beginnings(labels, continues[units])
        means = np.add.reduceat(best, groups) / np.diff(groups, append=len(units))
        edges = itertools.pairwise((np.append(units[groups], len(scores)) + first).tolist())
        return [
            Entity(
                names[label],
                score,
                int(self.offsets[start, 0]),
                int(self.offsets[stop - 1, 1]),
                range(start, stop),
            )
            for label, score, (start, stop) in zip(
                labels[groups].tolist(), means.tolist(), edges, strict=True
            )
            if names[label] not in self.ignored
        ]


def _units(scores: Array, continues_a_word: Array, strategy: Strategy) -> tuple[Array, Array]:
    """Returns the first token of each unit that gets one label, a token or a word, and the unit's scores."""
    if strategy in ("none", "simple"):
        return np.arange(len(scores)), scores
    begins = np.concatenate([[True], ~continues_a_word[1:]])
    words = np.flatnonzero(begins)
    if strategy == "average":
        return words, np.add.reduceat(scores, words) / np.diff(words, append=len(scores))[:, None]
    if strategy == "max":
        surest_first = np.lexsort((-scores.max(axis=1), begins.cumsum()))
        return words, scores[surest_first[words]]
    return words, scores[words]


def _without_overlaps(seen: list[Entity], stitched: list[Entity]) -> list[Entity]:
    """Of entities that overlap, keeps the longest, and then the surest, as the pipeline does.

    The pipeline has only those that single windows have `seen`, so it cuts one that no window holds whole. A
    `stitched` entity therefore competes too, but loses to one of the same length.
    """
    ranked = [((each.end - each.start, each.score), each) for each in seen]
    ranked += [((each.end - each.start, -1.0), each) for each in stitched]
    kept: list[tuple[tuple[int, float], Entity]] = []
    for rank, entity in sorted(ranked, key=lambda pair: pair[1].start):
        # Tokens are compared too, since an entity of a trimmed space has no characters.
        if not kept or (entity.start >= kept[-1][1].end and entity.tokens != kept[-1][1].tokens):
            kept.append((rank, entity))
        elif rank > kept[-1][0]:
            kept[-1] = rank, entity
    return [entity for _, entity in kept]
