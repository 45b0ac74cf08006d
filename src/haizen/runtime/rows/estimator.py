"""A fitted object with scikit-learn's methods, as a model of rows."""

import re
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from haizen.core.columns import Answer, Column, Row
from haizen.core.errors import BadInput, ModelError, SetupError, one_line
from haizen.core.tensors import Array
from haizen.modalities.values import to_json
from haizen.runtime.rows.estimator_columns import ColumnSurvey
from haizen.runtime.rows.original import Ranked
from haizen.runtime.rows.probes import random_rows, with_value
from haizen.runtime.rows.survey import try_scoring
from haizen.serialization.text import parse_json

_CLUSTERS = ("clusterer", "outlier_detector", "density_estimator")


class Estimator:
    library, extra = "scikit-learn", "sklearn"
    scores_rows_apart = False
    notes: tuple[str, ...] = ()
    float32_columns: frozenset[int] = frozenset()  # The compiler's `fitted_type` module finds these.
    _spellings: Mapping[int, type] = {}

    def __init__(self, model: Any) -> None:
        self.model = model
        if not hasattr(model, "predict") and not hasattr(model, "transform"):
            raise SetupError(f"it holds a {type(model).__name__}, which has neither predict nor transform")
        _check_it_is_fitted(model)
        self._survey = ColumnSurvey(model)
        self.columns: tuple[Column, ...] = self._survey.columns
        self.answer, self.labels = self._answer_and_labels()
        last = steps_of(model)[-1]
        if getattr(last, "n_jobs", None) and type(last).__module__.startswith("sklearn."):
            last.n_jobs = 1  # Otherwise each request would start a pool of threads.
        self._settle_digits()

    def _settle_digits(self) -> None:
        """Works out how to pass categories that look like numbers, when custom code precedes the encoder.

        The encoder's category "7" may have been fitted from "7", 7 or 7.0, and only the same form matches it.
        """
        hidden = self._survey.hidden_categories
        digits = {place: kind for place, each in hidden.items() if (kind := _spelling(each))}
        if not digits:
            return
        row = random_rows(self.columns, 1, [1.0], is_signed=False)[0]
        row = tuple(hidden[place][0] if place in hidden else value for place, value in enumerate(row))
        self._spellings, takes_text = digits, bool(try_scoring(self, [row]))
        self.columns = tuple(
            replace(column, kind="text")
            if place in digits and takes_text and not try_scoring(self, [with_value(row, place, 1)])
            else column
            for place, column in enumerate(self.columns)
        )

    def _answer_and_labels(self) -> tuple[Answer, tuple[str, ...]]:
        model = self.model
        if not hasattr(model, "predict"):
            return "numbers", ()
        classes = getattr(model, "classes_", None)
        if isinstance(classes, np.ndarray) and classes.ndim == 1:
            return "classes", tuple(map(str, classes.tolist()))
        kind = model.__sklearn_tags__().estimator_type if hasattr(model, "__sklearn_tags__") else None
        return ("integer" if kind in _CLUSTERS else "number" if kind == "regressor" else "value"), ()

    def features(self, rows: Sequence[Row]) -> Any:
        """Returns the rows in the form that the model was given when it was fitted."""
        columns = self.columns
        if self._survey.takes_a_list:
            return [row[0] for row in rows]
        if all(column.kind not in ("text", "value") for column in columns):
            table = np.array(rows, np.float64)
            narrow = sorted(self.float32_columns)
            if columns[0].name:
                frame = pd.DataFrame(table, columns=[c.name for c in columns])
                return frame.astype({columns[n].name: np.float32 for n in narrow}) if narrow else frame
            table[:, narrow] = table[:, narrow].astype(np.float32)
            others = [c for n, c in enumerate(columns) if c.is_used and n not in self.float32_columns]
            is_narrow = narrow and all(c.kind == "number" and c.categories for c in others)
            return table.astype(np.float32) if is_narrow else table
        series = {}
        for position, (column, values) in enumerate(zip(columns, zip(*rows, strict=True), strict=True)):
            missing = None if position in self._survey.missing_as_none else np.nan
            filled = pd.Series([missing if value is None else value for value in values], dtype=object)
            if column.kind == "value":
                filled = filled.infer_objects()
            elif column.kind != "text":
                filled = filled.astype(np.float64)
            if position in self.float32_columns and filled.dtype.kind in "if":
                filled = filled.astype(np.float32)
            series[column.name or position] = filled
        frame = pd.DataFrame(series)
        if columns[0].name:
            return frame
        return frame.to_numpy(np.float32 if (frame.dtypes == np.float32).all() else object)

    def score(self, rows: Sequence[Row]) -> list[Any]:
        """Scores the rows, in groups whose values have the same types.

        A column of unknown kind takes its dtype from its values, so mixing types would let one row change
        another's answer.
        """
        for place, kind in self._spellings.items():
            rows = [with_value(row, place, _spelled(row[place], kind)) for row in rows]
        unknown = [position for position, each in enumerate(self.columns) if each.kind == "value"]
        groups: dict[tuple[type, ...], list[int]] = defaultdict(list)
        for number, row in enumerate(rows):
            groups[tuple(type(row[position]) for position in unknown)].append(number)
        answers: dict[int, Any] = {}
        for numbers in groups.values():
            answers.update(zip(numbers, self._score_together([rows[each] for each in numbers]), strict=True))
        return [answers[number] for number in range(len(rows))]

    def _score_together(self, rows: Sequence[Row]) -> list[Any]:
        try:
            with warnings.catch_warnings(action="ignore"):
                answers = self._score(self.features(rows))
        except (ValueError, TypeError, KeyError, OverflowError) as error:
            raise BadInput(f"the model refused this row: {one_line(error, 200)}") from None
        if len(answers) != len(rows):
            raise ModelError(f"the model gave {len(answers)} answers for {len(rows)} rows")
        return answers

    def _score(self, features: Any) -> list[Any]:
        if not hasattr(self.model, "predict"):
            return _listed(self.model.transform(features))
        predicted = dense(self.model.predict(features))
        # A multi-label classifier gives several labels for a row, which are returned as a list.
        if self.answer != "classes" or predicted.size != len(predicted):
            return _listed(predicted.ravel() if predicted.size == len(predicted) else predicted)
        positions = {label: position for position, label in enumerate(self.model.classes_.tolist())}
        best = [positions[label] for label in predicted.ravel().tolist()]
        return list(map(Ranked, self._scores(features, best).tolist(), best))

    def _scores(self, features: Any, best: list[int]) -> Array:
        model, count = self.model, len(self.labels)
        if hasattr(model, "predict_proba"):
            return dense(model.predict_proba(features))
        is_by_pairs = getattr(steps_of(model)[-1], "decision_function_shape", "") == "ovo" and count > 2
        if hasattr(model, "decision_function") and not is_by_pairs:
            margins = dense(model.decision_function(features))
            return np.column_stack([-margins, margins]) if margins.ndim == 1 else margins
        return np.eye(count)[best]


def _spelling(categories: Sequence[Any]) -> type | None:
    """Returns float if a category is text like "7.0", int if one is like "7", and otherwise None."""
    texts = [each for each in categories if isinstance(each, str)]
    if any(re.fullmatch(r"-?\d+\.0", each) for each in texts):
        return float
    return int if any(re.fullmatch(r"-?\d+", each) for each in texts) else None


def _spelled(value: Any, kind: type) -> Any:
    is_whole = type(value) in (int, float) and abs(value) < 2**53 and value == int(value)
    return kind(value) if is_whole else value


def steps_of(model: Any) -> list[Any]:
    """Returns the estimators that run, in order, unwrapping hyperparameter searches and pipelines."""
    if type(model).__module__.startswith("sklearn.") and hasattr(model, "best_estimator_"):
        return steps_of(model.best_estimator_)
    if type(model) is not Pipeline:
        return [model]
    return [each for _, step in model.steps if step not in (None, "passthrough") for each in steps_of(step)]


def read_by_the_last_step(estimator: Estimator, rows: Sequence[Row]) -> Array:
    table = estimator.features(rows)
    for step in steps_of(estimator.model)[:-1]:
        table = step.transform(table)
    return dense(table).astype(np.float64)


def dense(values: Any) -> Array:
    return np.asarray(values.toarray() if hasattr(values, "toarray") else values)


def _listed(values: Any) -> list[Any]:
    array = dense(values)
    return list(array.tolist() if array.dtype.kind in "biufU" else parse_json(to_json(array.tolist())))


def _check_it_is_fitted(model: Any) -> None:
    if type(model).__module__.startswith("sklearn."):
        try:
            check_is_fitted(model)
        except NotFittedError:
            raise SetupError(f"its {type(model).__name__} has not been fitted") from None
