"""What the drift figure compares of a row and of its answer."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from haizen.core.columns import Column, Row
from haizen.runtime.bundles.profile import write_profile
from haizen.runtime.rows.original import Ranked
from haizen.tasks.common.features import MAX_FEATURES, Features, of_scores

_LEAST_PROBABILITY = 1e-12


def features_of(columns: Sequence[Column], row: Row, answer: Any) -> tuple[Features, Features]:
    return _of_a_row(columns, row), _of_an_answer(answer)


def profile_rows(folder: Path, columns: Sequence[Column], rows: Sequence[Row], answers: Sequence[Any]) -> str:
    """Writes the drift profile of the rows and their answers, and returns a note for the report."""
    return write_profile(folder, [_of_a_row(columns, row) for row in rows], list(map(_of_an_answer, answers)))


def _of_a_row(columns: Sequence[Column], row: Row) -> Features:
    features: Features = {}
    for place, (column, value) in enumerate(zip(columns[:MAX_FEATURES], row, strict=False)):
        name = column.name or f"column {place + 1}"
        if column.is_used and column.categories:
            features[name] = -1 if value is None else column.codes.get(value, len(column.codes))
        elif column.is_used and column.kind in ("number", "integer", "boolean"):
            features[name] = math.nan if value is None else float(value)
    return features


def _of_an_answer(answer: Any) -> Features:
    if isinstance(answer, Ranked):
        scores = np.array(answer.scores)
        # Probabilities saturate near 0 and 1, so their logarithms are compared.
        if scores.min() >= 0 and math.isclose(scores.sum(), 1, abs_tol=1e-3):
            scores = np.log(np.maximum(scores, _LEAST_PROBABILITY))
        return of_scores(scores) | {"class": int(answer.best)}
    if isinstance(answer, int | float):
        return {"answer": float(answer)}
    numbers = enumerate(answer[:MAX_FEATURES] if isinstance(answer, list) else ())
    return {f"answer[{place}]": float(each) for place, each in numbers if isinstance(each, int | float)}
