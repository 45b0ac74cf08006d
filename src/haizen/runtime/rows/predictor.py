"""The predictor that serves a bundle of rows."""

import contextlib
import functools
import itertools
import math
import random
import threading
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from time import perf_counter
from typing import Any
from urllib.parse import quote

import msgspec
import numpy as np

from haizen.core.columns import BUILT_IN_XGBOOST_KEY, OBJECTIVE_KEY, Row
from haizen.core.errors import BadInput, Cancelled, HaizenError, ModelError, SetupError
from haizen.core.predictor import Call, Description, Report
from haizen.core.settings import MAX_ROWS
from haizen.core.stages import spent
from haizen.core.tensors import Array
from haizen.modalities.table.number_rows import NumberRows
from haizen.runtime.bundles.checks import read_checks
from haizen.runtime.bundles.drift import DriftWatch
from haizen.runtime.bundles.manifest import CHECKS_FILE, GRAPH_FILE, Manifest, read_manifest
from haizen.runtime.rows.drift import features_of
from haizen.runtime.rows.formats import FORMATS
from haizen.runtime.rows.graph_scorer import GraphScorer, agreeing
from haizen.runtime.rows.matrix import INPUT, OUTPUT, to_matrix
from haizen.runtime.rows.original import Original, Ranked
from haizen.runtime.rows.row_wise import part_that_may_mix_rows
from haizen.tasks.common.classes.config import DEFAULT_TOP_K, RANKED
from haizen.tasks.common.parameters import top_k
from haizen.tasks.rows.config import RowsConfig

_ROWS_AT_ONCE = 512
_PRESENTED_AT_ONCE = 4096


class RowsPredictor:
    """An instance is a row, or a list of rows, whose answer is a list too."""

    def __init__(self, folder: str, is_always_alone: bool = False) -> None:
        """`is_always_alone` is accepted because all bundle predictors take it. It has no effect here."""
        self._folder = Path(folder)
        manifest = read_manifest(self._folder)
        config, chosen = manifest.model.task, manifest.plan.chosen
        if not isinstance(config, RowsConfig):
            raise SetupError(f"{manifest.model.name} does not take rows")
        self._config, self._columns = config, manifest.model.graph.columns
        self._at_once = _ROWS_AT_ONCE if manifest.model.rows_are_independent else 1
        self._turn = threading.Lock()
        self._drift, self._chance = DriftWatch.of(self._folder), random.Random()
        self._opened: Original | None = None
        self._graph, max_batch = None, chosen.layout.max_batch
        if config.coverage:
            self._graph = GraphScorer(self._folder / GRAPH_FILE, self._columns, config.answer)
            _check_here(self._graph, self._folder, config.coverage.tolerance)
        elif part_that_may_mix_rows(self._original()):
            # The model may mix rows, so it gets each request's rows as one table, as it would from its
            # library, and is never batched with another request.
            max_batch, self._at_once = 1, MAX_ROWS if manifest.model.rows_are_independent else 1
        self._unseen_codes = np.array([len(column.categories) or np.nan for column in self._columns])
        self._open_columns = [
            (place, each)
            for place, each in enumerate(self._columns)
            if each.categories and each.takes_unseen and each.kind != "value"
        ]
        graph = manifest.model.graph
        report = Report(agreement=manifest.agreement, plan=msgspec.to_builtins(manifest.plan))
        self.description = Description(
            (replace(graph, schema=RANKED) if graph.gives == "classes" else graph,),
            max_batch,
            chosen.build.name,
            schemas={
                OBJECTIVE_KEY: self._objective(manifest),
                BUILT_IN_XGBOOST_KEY: Path(config.original).name == "xgboost-model",
            },
            reports=(report,),
        )

    def _objective(self, manifest: Manifest) -> str | None:
        """Returns XGBoost's objective, "" if none applies, or None if it is unknown.

        An older bundle does not record the objective, but may hold the model's own file.
        """
        if self._config.objective is not None:
            return self._config.objective
        if all(each.build.engine != "xgboost" for each in manifest.plan.candidates):
            return ""
        with contextlib.suppress(SetupError):
            if self._config.original:
                return str(getattr(self._original(), "objective", ""))
        return None

    def _original(self) -> Original:
        if not self._opened:
            opened: Any = FORMATS[self._config.format].open(self._folder / self._config.original)
            if self._config.float32_columns:  # Only an Estimator has such columns.
                opened.float32_columns = frozenset(self._config.float32_columns)
            self._opened = opened
        assert self._opened
        return self._opened

    def predict(self, calls: Sequence[Call], alone: bool) -> list[list[Any] | Exception]:
        rows = [_rows_of(call.instances) for call in calls]
        if len(calls) == 1:
            return [self._answers(calls[0], rows[0])]
        if self.description.max_batch > 1 and sum(map(len, rows)) <= self._at_once:
            with contextlib.suppress(HaizenError):
                scored = iter(self._score([row for each in rows for row in each]))
                return [
                    self._answers(call, own, list(itertools.islice(scored, len(own))))
                    for call, own in zip(calls, rows, strict=True)
                ]
        half = len(calls) // 2  # The batch is split, so that a refused row fails only its own request.
        return self.predict(calls[:half], alone) + self.predict(calls[half:], alone) if calls else []

    def _answers(
        self, call: Call, rows: Sequence[Row], scored: list[Any] | None = None
    ) -> list[Any] | Exception:
        try:
            given = self._score_in_turns(call, rows) if scored is None else scored
            started = perf_counter()
            answers = self._presented(call, given)
            spent("encode", started, perf_counter())
        except HaizenError as error:
            return error
        self._tell_of_unseen(call, rows)
        if self._drift and rows and self._drift.wants_one():
            seen = self._chance.randrange(len(rows))
            self._drift.observe(functools.partial(features_of, self._columns, rows[seen], given[seen]))
        if isinstance(rows, NumberRows):
            return answers
        rest = iter(answers)
        return [
            [next(rest) for _ in each] if isinstance(each, list) else next(rest) for each in call.instances
        ]

    def _score_in_turns(self, call: Call, rows: Sequence[Row]) -> list[Any]:
        """Scores the rows in chunks. After a refusal the chunks are halved until the faulty row is found."""
        scored: list[Any] = []
        size = self._at_once
        while some := rows[len(scored) : len(scored) + size]:
            if not call.is_wanted():
                raise Cancelled("the client left")
            try:
                scored += self._score(some)
            except HaizenError as error:
                if len(some) == 1:
                    raise error.at_instance(len(scored), len(rows)) from None
                size = len(some) // 2
        return scored

    def _score(self, rows: Sequence[Row]) -> list[Any]:
        started = perf_counter()
        try:
            return self._ask_the_model(rows)
        finally:
            spent("engine", started, perf_counter())

    def _ask_the_model(self, rows: Sequence[Row]) -> list[Any]:
        if not self._graph:
            return self._ask_the_original(rows)
        matrix = to_matrix(rows, self._columns)
        answers, faults = self._graph.answers(matrix), self._faults(matrix)
        if faults and not self._config.original:
            fault = next(iter(faults.values()))
            raise BadInput(f"{fault}, which this bundle was not proven to answer rightly; serve its source")
        if faults:
            others = self._ask_the_original([rows[position] for position in faults])
            for position, answer in zip(faults, others, strict=True):
                answers[position] = answer
        return answers

    def _ask_the_original(self, rows: Sequence[Row]) -> list[Any]:
        with self._turn:
            return self._original().score(list(rows))

    def _faults(self, matrix: Array) -> dict[int, str]:
        """Returns the rows that are outside what the compiler's check covered, each with the reason."""
        coverage = self._config.coverage
        assert coverage
        oddities = [("a number this large", np.abs(matrix) > coverage.largest)]
        if not coverage.missing:
            oddities.append(("no value", np.isnan(matrix) & [column.is_used for column in self._columns]))
        if not coverage.unseen:
            oddities.append(("an unseen category", matrix == self._unseen_codes))
        return {
            row: f"{self._columns[place].title(place)} has {noun}"
            for noun, found in oddities
            if found.any()
            for row, place in np.argwhere(found).tolist()
        }

    def _tell_of_unseen(self, call: Call, rows: Sequence[Row]) -> None:
        """Adds a notice for unseen categories. The model answers them, but they may be misspelt."""
        unseen = [
            quote(column.name or str(place + 1))
            for place, column in self._open_columns
            if any(row[place] is not None and row[place] not in column.codes for row in rows)
        ]
        if unseen:
            call.notices["unseen"] = ",".join(unseen[:20])

    def _presented(self, call: Call, given: list[Any]) -> list[Any]:
        count = top_k(call.parameters, DEFAULT_TOP_K) if self._config.answer == "classes" else DEFAULT_TOP_K
        answers: list[Any] = []
        for start in range(0, len(given), _PRESENTED_AT_ONCE):
            if start and not call.is_wanted():
                raise Cancelled("the client left")
            answers += [self._present(each, count) for each in given[start : start + _PRESENTED_AT_ONCE]]
        return answers

    def _present(self, answer: Any, count: int) -> Any:
        if not isinstance(answer, Ranked):
            if self._config.answer == "number" and isinstance(answer, float) and not math.isfinite(answer):
                raise ModelError("the model's answer for this row is not a finite number")
            return answer
        scores, labels = answer.scores, self._config.classes.labels
        if len(scores) != len(labels) or not math.isfinite(sum(scores)):
            raise ModelError("the model's scores for this row are not one finite number for each class")
        order = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)
        if order[0] != answer.best:
            order.sort(key=lambda index: index != answer.best)
        return [{"label": labels[index], "index": index, "score": scores[index]} for index in order[:count]]


def _rows_of(instances: Sequence[Any]) -> Sequence[Row]:
    if isinstance(instances, NumberRows):
        return instances
    return [row for each in instances for row in (each if isinstance(each, list) else [each])]


def _check_here(graph: GraphScorer, folder: Path, tolerance: float) -> None:
    """Reruns the stored checks, since the bundle may come from another CPU or engine version."""
    for check in read_checks(folder / CHECKS_FILE):
        if (
            check.expected
            and not agreeing(graph.run(check.feeds[INPUT]), check.expected[OUTPUT], tolerance).all()
        ):
            raise SetupError(
                "on this machine, the bundle's graph does not give the answers that it was checked with"
            )
