"""The predictor that serves a bundle of rows."""

import math
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from haizen.bundles.checks import read_checks
from haizen.bundles.manifest import CHECKS_FILE, GRAPH_FILE, read_manifest
from haizen.core.columns import Row
from haizen.core.errors import BadInput, Cancelled, HaizenError, ModelError, SetupError
from haizen.core.predictor import Call, Description
from haizen.core.tensors import Array
from haizen.tabular.formats import FORMATS
from haizen.tabular.graph_scorer import GraphScorer, agreeing
from haizen.tabular.matrix import INPUT, OUTPUT, to_matrix
from haizen.tabular.original import Original, Ranked
from haizen.tasks.classify import DEFAULT_TOP_K
from haizen.tasks.config import RowsConfig
from haizen.tasks.parameters import top_k

_ROWS_AT_ONCE = 512


class RowsPredictor:
    """An instance is a row, or a list of rows, whose answer is a list too."""

    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)
        manifest = read_manifest(self._folder)
        config, chosen = manifest.model.task, manifest.plan.chosen
        if not isinstance(config, RowsConfig):
            raise SetupError(f"{manifest.model.name} does not take rows")
        self._config, self._columns = config, manifest.model.graph.columns
        self._at_once = _ROWS_AT_ONCE if manifest.model.rows_are_independent else 1
        self._turn, self._opened = threading.Lock(), list[Original]()
        self._graph = None
        if config.coverage:
            self._graph = GraphScorer(self._folder / GRAPH_FILE, self._columns, config.answer)
            _check_here(self._graph, self._folder, config.coverage.tolerance)
        else:
            self._original()
        self._unseen_codes = np.array([len(column.categories) or np.nan for column in self._columns])
        self.description = Description((manifest.model.graph,), chosen.layout.max_batch, chosen.build.name)

    def _original(self) -> Original:
        if not self._opened:
            self._opened.append(FORMATS[self._config.format].open(self._folder / self._config.original))
        return self._opened[0]

    def predict(self, calls: Sequence[Call], alone: bool) -> list[list[Any] | Exception]:
        rows = [list(map(_rows_of, call.instances)) for call in calls]
        joined = [row for instances in rows for instance in instances for row in instance]
        scored: list[Any] = []
        for start in range(0, len(joined), self._at_once):
            if start and not any([call.is_wanted() for call in calls]):  # noqa: C419 (asking is progress)
                return [Cancelled("the client left") for _ in calls]
            scored += self._score(joined[start : start + self._at_once])
            if len(calls) == 1 and (
                failed := [each for each in scored[start:] if isinstance(each, Exception)]
            ):
                scored += failed[:1] * (len(joined) - len(scored))
                break
        results: list[list[Any] | Exception] = []
        end = 0
        for call, instances in zip(calls, rows, strict=True):
            start, end = end, end + sum(map(len, instances))
            try:
                results.append(self._answers(call, scored[start:end]))
            except HaizenError as error:
                results.append(error)
        return results

    def _score(self, rows: Sequence[Row]) -> list[Any]:
        """Each row's answer, or its error."""
        if not self._graph:
            return self._ask_the_original(rows)
        matrix = to_matrix(rows, self._columns)
        faults = self._faults(matrix)
        if not faults:
            return self._graph.answers(matrix)
        answers = self._graph.answers(matrix)
        if self._config.original:
            others: list[Any] = self._ask_the_original([rows[position] for position in faults])
        else:
            others = [
                BadInput(f"{fault}, which this bundle was not proven to answer rightly; serve its source")
                for fault in faults.values()
            ]
        for position, answer in zip(faults, others, strict=True):
            answers[position] = answer
        return answers

    def _faults(self, matrix: Array) -> dict[int, str]:
        """The rows that the check did not cover, each with what is odd about it."""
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

    def _ask_the_original(self, rows: Sequence[Row]) -> list[Any]:
        """A refusal belongs to its row, so rows that fail together are asked again in halves."""
        try:
            with self._turn:
                return self._original().score(rows)
        except HaizenError as error:
            if len(rows) == 1:
                return [error]
        half = len(rows) // 2
        return self._ask_the_original(rows[:half]) + self._ask_the_original(rows[half:])

    def _answers(self, call: Call, scored: list[Any]) -> list[Any]:
        presented = []
        for position, each in enumerate(scored):
            if isinstance(each, HaizenError):
                raise each.at_instance(position, len(scored))
            presented.append(self._present(each, call.parameters))
        rest = iter(presented)
        return [
            [next(rest) for _ in each] if isinstance(each, list) else next(rest) for each in call.instances
        ]

    def _present(self, answer: Any, parameters: Mapping[str, Any]) -> Any:
        if not isinstance(answer, Ranked):
            if self._config.answer == "number" and isinstance(answer, float) and not math.isfinite(answer):
                raise ModelError("the model's answer for this row is not a finite number")
            return answer
        scores, labels = answer.scores, self._config.classes.labels
        if len(scores) != len(labels) or not math.isfinite(sum(scores)):
            raise ModelError("the model's scores for this row are not one finite number for each class")
        order = sorted(range(len(scores)), key=lambda index: (index != answer.best, -scores[index]))
        return [
            {"label": labels[index], "index": index, "score": scores[index]}
            for index in order[: top_k(parameters, DEFAULT_TOP_K)]
        ]


def _rows_of(instance: Row | list[Row]) -> list[Row]:
    return instance if isinstance(instance, list) else [instance]


def _check_here(graph: GraphScorer, folder: Path, tolerance: float) -> None:
    """The bundle may come from another CPU, or from another version of the engine."""
    for check in read_checks(folder / CHECKS_FILE):
        if (
            check.expected
            and not agreeing(graph.run(check.feeds[INPUT]), check.expected[OUTPUT], tolerance).all()
        ):
            raise SetupError(
                "on this machine, the bundle's graph does not give the answers that it was checked with"
            )
