"""Prove that a graph answers as its estimator does, and find the rows for which it does not."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from haizen.compiler.rows.fitted_probes import rows_like_its_data
from haizen.compiler.rows.split_probes import SplitProbes, split_probes
from haizen.compiler.rows.to_onnx import Converted
from haizen.core.columns import Column, Row
from haizen.core.errors import BadInput
from haizen.runtime.bundles.checks import Check
from haizen.runtime.rows.estimator import Estimator, read_by_the_last_step
from haizen.runtime.rows.graph_scorer import GraphScorer, agreeing, numbers_of
from haizen.runtime.rows.matrix import INPUT, OUTPUT, to_matrix
from haizen.runtime.rows.original import NotConvertible, Ranked
from haizen.runtime.rows.probes import random_rows, unseen_value, with_each_changed
from haizen.tasks.rows.config import Coverage

_TOLERANCE, _FLOAT32_TOLERANCE = 1e-8, 1e-5
_RANDOM_ROWS, _STORED_ROWS, _AT_ONCE = 1000, 200, 4096
_HUGE_SCALES = (1e6, 1e9, 1e12, 1e20, 1e29)
_LARGEST = 1e30


@dataclass(frozen=True)
class Proof:
    coverage: Coverage
    summary: str
    stored: Check  # The check that the bundle stores. It holds only synthetic rows.


class Checker:
    def __init__(self, estimator: Estimator, converted: Converted, graph: GraphScorer) -> None:
        self._estimator, self._converted, self._graph = estimator, converted, graph
        self._columns: Sequence[Column] = graph.columns
        is_rough = estimator.float32_columns or (converted.ensemble and converted.ensemble.sums_in_float32)
        self._tolerance = _FLOAT32_TOLERANCE if is_rough else _TOLERANCE
        self._count = 0

    def prove(self, samples: Sequence[Row]) -> Proof:
        """Raises NotConvertible unless the graph agrees on every ordinary row.

        Missing values, unseen categories and huge numbers are each judged separately, and only limit the
        coverage.
        """
        columns = self._columns
        usual = random_rows(columns, max(_RANDOM_ROWS, *(2 * len(each.categories) for each in columns)))
        usual += rows_like_its_data(self._estimator, usual[: _RANDOM_ROWS // 2])
        splits = self._split_probes(usual)
        self._require(usual, "random rows")
        self._require(splits.rows, "rows at its thresholds")
        self._require(samples, "samples")
        varied = [*usual[:200], *usual[-200:], *splits.rows[:: len(splits.rows) // 300 + 1], *samples[:300]]
        if len(np.unique(self._graph.run(to_matrix(varied, columns)), axis=0)) == 1 and not splits.total:
            raise NotConvertible("every row that was tried got one answer, which proves nothing")

        used = [(position, column) for position, column in enumerate(columns) if column.is_used]
        missing = {position: None for position, column in used if column.takes_missing}
        unseen = {n: unseen_value(c) for n, c in used if c.categories and c.takes_unseen}
        at_splits = [row for row in splits.with_missing if self._is_allowed(row)]
        ordinary = to_matrix([*usual, *splits.rows, *samples], columns)
        coverage = Coverage(
            missing=self._holds([*with_each_changed(varied, missing), *at_splits]),
            unseen=self._holds(with_each_changed(varied, unseen)),
            largest=_LARGEST
            if self._holds(random_rows(columns, 200, _HUGE_SCALES))
            else float(np.nanmax(np.abs(ordinary))),
            tolerance=self._tolerance,
        )
        kept = [
            *usual[:: len(usual) // _STORED_ROWS + 1],
            *splits.rows[:: len(splits.rows) // _STORED_ROWS + 1],
        ]
        stored = Check({INPUT: to_matrix(kept, columns)}, {OUTPUT: numbers_of(self._estimator.score(kept))})
        return Proof(coverage, self._summary(splits, len(samples)), stored)

    def _split_probes(self, usual: Sequence[Row]) -> SplitProbes:
        ensemble, steps = self._converted.ensemble, self._converted.before_the_trees
        if not ensemble:
            return SplitProbes([], [], 0, 0)
        transform = functools.partial(read_by_the_last_step, self._estimator)
        return split_probes(ensemble, self._columns, transform if steps else None, usual)

    def _is_allowed(self, row: Row) -> bool:
        pairs = zip(row, self._columns, strict=True)
        return all(value is not None or each.takes_missing or not each.is_used for value, each in pairs)

    def _holds(self, rows: Sequence[Row]) -> bool:
        try:
            self._require(rows, "")
        except NotConvertible:
            return False
        return True

    def _require(self, rows: Sequence[Row], noun: str) -> None:
        differing = 0
        for start in range(0, len(rows), _AT_ONCE):
            some = rows[start : start + _AT_ONCE]
            try:
                answers = self._estimator.score(some)
            except BadInput as error:
                raise NotConvertible(f"of {noun} that its graph would answer, {error}") from None
            found, expected = self._graph.run(to_matrix(some, self._columns)), numbers_of(answers)
            agrees = agreeing(found, expected, self._tolerance)
            if isinstance(answers[0], Ranked) and agrees.any():
                # The graph picks the class with the best score, but the model's own decision may be another.
                chosen = expected[np.arange(len(some)), [each.best for each in answers]]
                agrees &= ~(chosen < expected.max(axis=1) - self._tolerance)
            differing += int((~agrees).sum())
        if differing:
            raise NotConvertible(f"its answers differ on {differing:,} of {len(rows):,} {noun}")
        self._count += len(rows)

    def _summary(self, splits: SplitProbes, samples: int) -> str:
        kinds = ["random ones"]
        if splits.total:
            kinds.append(f"some on and either side of {splits.tried:,} of its {splits.total:,} thresholds")
        if samples:
            kinds.append(f"{samples:,} samples")
        return (
            f"The graph matches {self._estimator.library} within {self._tolerance:g} "
            f"on {self._count:,} rows: {'; '.join(kinds)}."
        )
