"""Form runs by a budget of tokens, for a graph that skips its padding."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from haizen.core.tensors import Array, Tensors
from haizen.runtime.engines.batching import Batcher, Runs

_MASK = "attention_mask"
# Attention still sees the padding. A place in a row costs it about this share of what a token costs the
# whole model, and as much again for each so many tokens in the row.
_COST_OF_A_PLACE, _DOUBLES_AT = 0.025, 40
# Starting another run costs about as much as this many tokens, so no run wastes more on its padding.
_MOST_WASTE = 16


class Packer(Batcher):
    """Sorts texts by length, and fills each run with up to `run_tokens` of their own tokens.

    A longer text runs alone. No run has more than `max_batch` rows.
    """

    def __init__(
        self, runner: Runs, max_batch: int, padding: Mapping[str, int], splits: bool, run_tokens: int
    ) -> None:
        super().__init__(runner, max_batch, padding, splits=splits)
        self._run_tokens = run_tokens

    def groups(self, instances: Sequence[Tensors]) -> Iterator[list[int]]:
        whole = {}
        for position, feeds in enumerate(instances):
            if len(instances) == 1 or self._is_ragged(feeds):
                yield [position]
            else:
                whole[position] = _lengths(feeds)
        yield from self._runs(whole)

    def _is_ragged(self, feeds: Tensors) -> bool:
        """Whether an instance needs several runs."""
        return len(feeds[_MASK]) > 1 and len(self._parts(feeds)) > 1

    def _parts(self, feeds: Tensors) -> list[Array]:
        rows = {row: [length] for row, length in enumerate(_lengths(feeds))}
        return [np.array(run) for run in self._runs(rows)]

    def _runs(self, items: Mapping[int, list[int]]) -> Iterator[list[int]]:
        """Divides items, each of which is the lengths of some rows, into runs."""
        run: list[int] = []
        rows, tokens, cost = 0, 0, 0.0
        for key in sorted(items, key=lambda key: max(items[key])):
            lengths = items[key]
            own = len(lengths), sum(lengths), sum(map(_cost_of_attention, lengths))
            rows, tokens, cost = rows + own[0], tokens + own[1], cost + own[2]
            waste = rows * _cost_of_attention(max(lengths)) - cost
            if run and (rows > self._max_batch or tokens > self._run_tokens or waste > _MOST_WASTE):
                yield run
                run, (rows, tokens, cost) = [], own
            run.append(key)
        if run:
            yield run


def first_text(feeds: Tensors) -> Tensors:
    """Returns the first row without its padding, for which a graph that packs gives every output in full."""
    length = _lengths(feeds)[0]
    return {name: array[:1, :length] for name, array in feeds.items()}


def _lengths(feeds: Tensors) -> list[int]:
    if len(mask := feeds[_MASK]) == 1:  # Counting along an axis takes ten times as long.
        return [int(np.count_nonzero(mask))]
    lengths: list[int] = np.count_nonzero(mask, axis=1).tolist()
    return lengths


def _cost_of_attention(length: int) -> float:
    return length * _COST_OF_A_PLACE * (1 + length / _DOUBLES_AT)
