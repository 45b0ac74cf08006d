"""Probes which unusual rows a model refuses, so that errors can name the column and no graph answers them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from haizen.core.columns import Answer, Column, Row
from haizen.core.errors import HaizenError
from haizen.runtime.rows.original import Original, Ranked
from haizen.runtime.rows.probes import random_rows, unseen_value, with_value

_ROWS = 8
REFUSALS = (HaizenError, ArithmeticError, AttributeError, LookupError)


@dataclass(frozen=True)
class Survey:
    columns: tuple[Column, ...]
    answer: Answer
    rows: Sequence[Row] = ()  # Some rows that the model answers.
    # Whether a row was seen to get the same answer alone as among others.
    rows_are_independent: bool = False


def survey(original: Original, samples: Sequence[Row]) -> Survey:
    columns = original.columns
    for rows in (samples[:_ROWS], random_rows(columns, _ROWS, [1.0], is_signed=False)):
        if rows and (answers := try_scoring(original, rows)):
            break
        if not original.scores_rows_apart:
            rows = [row for row in rows if try_scoring(original, [row])]
            if rows and (answers := try_scoring(original, rows)):
                break
    else:
        return Survey(columns, original.answer, rows_are_independent=original.scores_rows_apart)
    if original.scores_rows_apart:
        return Survey(columns, original.answer, rows, rows_are_independent=True)
    alone = [(try_scoring(original, [row]) or [None])[0] for row in rows]
    independent = len(rows) > 1 and all(map(_is_alike, alone, answers))
    return Survey(_with_refusals(original, rows[0]), _answer_like(answers[0], original), rows, independent)


def try_scoring(original: Original, rows: Sequence[Row]) -> list[Any] | None:
    try:
        return original.score(rows)
    except REFUSALS:
        return None


def _answer_like(example: Any, original: Original) -> Answer:
    """Infers the kind of answer from an example, since an estimator does not declare its output count."""
    if not isinstance(example, list):
        return original.answer
    return "numbers" if all(type(each) is float for each in example) else "value"


def _is_alike(one: Any, other: Any) -> bool:
    if isinstance(one, Ranked) and isinstance(other, Ranked):
        one, other = one.scores, other.scores
    try:
        return bool(one == other or np.allclose(one, other, rtol=1e-6, atol=1e-9, equal_nan=True))
    except (TypeError, ValueError):
        return False


def _with_refusals(original: Original, row: Row) -> tuple[Column, ...]:
    columns = original.columns
    used = [position for position, column in enumerate(columns) if column.is_used]
    needed = _refused(
        original, [n for n in used if columns[n].takes_missing], lambda n: with_value(row, n, None)
    )
    coded = [n for n in used if columns[n].categories and columns[n].takes_unseen]
    closed = _refused(original, coded, lambda n: with_value(row, n, unseen_value(columns[n])))
    return tuple(
        replace(
            column,
            takes_missing=column.takes_missing and position not in needed,
            takes_unseen=column.takes_unseen and position not in closed,
        )
        for position, column in enumerate(columns)
    )


def _refused(original: Original, places: list[int], row_for: Callable[[int], Row]) -> set[int]:
    if not places or try_scoring(original, list(map(row_for, places))):
        return set()
    return {place for place in places if not try_scoring(original, [row_for(place)])}
