"""Rows that reach a tree's splits, and lie on each threshold and just either side of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from haizen.core.columns import Column, Row
from haizen.core.tensors import Array
from haizen.runtime.rows.original import NotConvertible
from haizen.runtime.rows.probes import with_value
from haizen.runtime.rows.trees import Ensemble, Tree

_MAX_SPLITS, _MAX_CELLS = 1500, 100_000
_FAR = 2.0**20
_LARGEST = 1e37  # A threshold beyond this only separates missing values from the rest.


@dataclass(frozen=True)
class Source:
    """Where a tree's feature comes from: it is `slope` times one column, plus `intercept`."""

    column: int
    slope: float = 1.0
    intercept: float = 0.0

    def value_for(self, feature: Array | float) -> Array:
        return np.asarray((feature - self.intercept) / self.slope)


@dataclass(frozen=True)
class SplitProbes:
    rows: list[Row]
    with_missing: list[Row]  # These reach a split with its own column missing.
    tried: int
    total: int


def split_probes(
    ensemble: Ensemble,
    columns: Sequence[Column],
    transform: Callable[[Sequence[Row]], Array] | None,
    usual: Sequence[Row],
) -> SplitProbes:
    """Makes rows that test a sample of the ensemble's splits.

    `transform` gives the features that the trees read, or is None if they read the columns directly.
    """
    numeric = [n for n, c in enumerate(columns) if c.is_used and c.kind == "number" and not c.categories]
    used = {int(feature) for tree in ensemble.trees for feature in np.unique(tree.feature[tree.splits()])}
    sources = trace(transform, usual[0], numeric, used) if transform else {n: Source(n) for n in numeric}
    splits = [tree.splits()[np.isin(tree.feature[tree.splits()], list(sources))] for tree in ensemble.trees]
    owners = np.repeat(np.arange(len(splits)), list(map(len, splits)))
    nodes, count = np.concatenate(splits), min(_MAX_SPLITS, max(_MAX_CELLS // len(columns), 200))
    chosen = np.sort(np.random.default_rng(0).permutation(len(nodes))[:count])
    rows, with_missing, parents = [], [], dict[int, Array]()
    for number, (owner, node) in enumerate(zip(owners[chosen].tolist(), nodes[chosen].tolist(), strict=True)):
        tree = ensemble.trees[owner]
        parents = parents if owner in parents else {owner: _parents(tree)}
        row = _reaching(tree, parents[owner], node, sources, usual[number % len(usual)])
        source = sources[int(tree.feature[node])]
        if node in tree.members:
            values = [float(min(tree.members[node], default=0))]
        else:
            values = _around(float(np.clip(tree.threshold[node], -_LARGEST, _LARGEST)), source)
        rows += [with_value(row, source.column, value) for value in values if abs(value) < _LARGEST / 10]
        with_missing.append(with_value(row, source.column, None))
    return SplitProbes(rows, with_missing, len(chosen), len(nodes))


def trace(
    transform: Callable[[Sequence[Row]], Array], row: Row, numeric: Sequence[int], used: set[int]
) -> dict[int, Source]:
    """Finds the column of which each used feature is a linear function.

    A feature that no numeric column changes comes from categories, and all of those are tried anyway.
    """
    sources: dict[int, Source] = {}
    points = (0.0, _FAR, -_FAR, 3.0)
    found = transform([with_value(row, column, value) for column in numeric for value in points] or [row])
    for number, column in enumerate(numeric):
        features = found[number * len(points) : (number + 1) * len(points)]
        changing = (features != features[0]).any(axis=0) & ~np.isnan(features).all(axis=0)
        for feature in used.intersection(np.flatnonzero(changing).tolist()):
            seen = features[:, feature]
            source = Source(column, (seen[1] - seen[2]) / (2 * _FAR), seen[0])
            line = source.slope * np.array(points) + source.intercept
            if feature in sources or not source.slope or not np.allclose(seen, line, rtol=1e-6):
                raise NotConvertible(
                    "its trees split on a blend of columns, so no row can be put on a threshold"
                )
            sources[feature] = source
    return sources


def _parents(tree: Tree) -> Array:
    parents, splits = np.zeros(len(tree.left), np.int64), tree.splits()
    parents[tree.left[splits]] = parents[tree.right[splits]] = splits
    return parents


def _reaching(tree: Tree, parents: Array, node: int, sources: dict[int, Source], row: Row) -> Row:
    """Changes a row so that it reaches a node.

    Of the ancestors that split on one column, only the nearest is used, since its bound is the tightest.
    """
    values, settled = list(row), set[int]()
    while node:
        child, node = node, int(parents[node])
        source, threshold = sources.get(int(tree.feature[node])), float(tree.threshold[node])
        if source and source.column not in settled and abs(threshold) < _LARGEST:
            settled.add(source.column)
            step = (abs(threshold) + 1e-9) * (-1e-6 if tree.left[node] == child else 1e-6)
            values[source.column] = float(source.value_for(threshold + step))
    return tuple(values)


def _around(threshold: float, source: Source) -> list[float]:
    """Returns values at a threshold: itself, its float32 neighbours, and the rounding boundaries between."""
    near = np.float32(threshold)
    singles = np.array([np.nextafter(near, -np.inf), near, np.nextafter(near, np.inf)], np.float64)
    edges = source.value_for(np.array([threshold, *(singles[:2] + singles[1:]) / 2]))
    beside = np.nextafter(edges, -np.inf), np.nextafter(edges, np.inf)
    return list(np.unique(np.concatenate([source.value_for(singles), edges, *beside])).tolist())
