"""Rows near those that an estimator was fitted on. Far from them, most models give one answer to all."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer

from haizen.core.columns import Row
from haizen.core.tensors import Array
from haizen.runtime.rows.estimator import Estimator, steps_of
from haizen.runtime.rows.estimator_columns import parts_of

# In these attributes an estimator keeps one or more points that describe its training data.
_CENTRES = (
    "cluster_centers_",
    "theta_",
    "means_",
    "mean_",
    "center_",
    "data_min_",
    "data_max_",
    "statistics_",
)


def rows_like_its_data(estimator: Estimator, rows: Sequence[Row]) -> list[Row]:
    """Returns `rows` with their numbers moved near the training data, where the estimator remembers it."""
    random, columns = np.random.default_rng(0), estimator.columns
    listed: list[Sequence[Any]] = list(zip(*rows, strict=True))
    found = list(_remembered(steps_of(estimator.model), range(len(columns))))
    for places, centres, spread in found:
        first, second = centres[random.integers(len(centres), size=(2, len(rows)))]
        between = first + random.random((len(rows), 1)) * (second - first)
        numbers = np.nan_to_num(between + random.standard_normal(between.shape) * spread)
        for place, values in zip(places, numbers.T.tolist(), strict=True):
            if columns[place].kind == "number" and not columns[place].categories:
                listed[place] = values
    return list(zip(*listed, strict=True)) if found else []


def _remembered(steps: Sequence[Any], places: Sequence[int]) -> Iterator[tuple[Sequence[int], Array, Array]]:
    """Yields some columns, the training points that a step remembers in them, and the spread around those."""
    for step in steps:
        if isinstance(step, ColumnTransformer):
            for part, chosen in parts_of(step):
                yield from _remembered(steps_of(part), [places[each] for each in chosen])
        points = [each for name in _CENTRES if isinstance(each := vars(step).get(name), np.ndarray)]
        if points := [each for each in points if each.dtype.kind == "f" and each.shape[-1] == len(places)]:
            centres, variance = np.vstack(points), vars(step).get("var_")
            spread = (
                np.abs(centres).mean(axis=0) / 10 if variance is None else np.sqrt(np.atleast_2d(variance)[0])
            )
            yield places, centres, spread
        if not isinstance(step, SimpleImputer):  # Any other step changes the numbers that the next one sees.
            return
