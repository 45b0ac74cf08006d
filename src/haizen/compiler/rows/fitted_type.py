"""Find the columns that an estimator was fitted on as float32.

A scaler rounds float32 in its own way, which moves a number that lies on a threshold to the other side.
"""

import contextlib
import copy
import functools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from sklearn.compose import ColumnTransformer
from sklearn.preprocessing import FunctionTransformer

from haizen.compiler.rows.fitted_probes import rows_like_its_data
from haizen.compiler.rows.split_probes import split_probes, trace
from haizen.compiler.rows.to_onnx import ensemble_of
from haizen.core.columns import Row
from haizen.core.tensors import Array
from haizen.runtime.rows.estimator import Estimator, read_by_the_last_step, steps_of
from haizen.runtime.rows.estimator_columns import is_passthrough, parts_of
from haizen.runtime.rows.graph_scorer import agreeing, numbers_of
from haizen.runtime.rows.probes import random_rows, with_value
from haizen.runtime.rows.survey import try_scoring
from haizen.runtime.rows.trees import Ensemble

_DIGITS = 6  # float32 always keeps this many significant decimal digits.
_MAX_THRESHOLDS = 30  # This limit is per feature.
_DOUBT = (
    "It does not show whether it was fitted on float32 or float64, and some rows get other answers as "
    "float32. It is given float64; if it was fitted on float32, give --samples as a float32 .npy file."
)


def settle_type(estimator: Estimator, sample_types: set[str]) -> list[str]:
    """Sets the estimator's `float32_columns`, and returns notes for the report."""
    columns = estimator.columns
    numeric = frozenset(
        n for n, c in enumerate(columns) if c.is_used and c.kind in ("number", "value") and not c.categories
    )
    if not numeric:
        return []
    rows = random_rows(columns, 200, [1.0, 10.0], is_signed=False)
    rows += rows_like_its_data(estimator, rows)
    with warnings.catch_warnings(action="ignore"):
        found = _shown(estimator, numeric, rows)
        if found is None and len(sample_types) == 1:
            found = numeric if sample_types == {"float32"} else frozenset()
        if found is None:
            return [_DOUBT] if _type_matters(estimator, numeric, rows) else []
    estimator.float32_columns = found
    return [f"It is given {len(found)} of its columns as float32, as it was fitted."] if found else []


def _shown(estimator: Estimator, numeric: frozenset[int], rows: Sequence[Row]) -> frozenset[int] | None:
    if kept := numeric.intersection(_kept(steps_of(estimator.model), range(len(estimator.columns)))):
        return kept
    if not try_scoring(estimator, rows[:8]) and try_scoring(_given(estimator, numeric), rows[:8]):
        return numeric
    with _unless_it_is_opaque():
        return _by_thresholds(estimator, numeric, rows[0])
    return None


def _unless_it_is_opaque() -> contextlib.suppress:
    """Suppresses errors, since the user's own steps may raise anything for a synthetic row."""
    return contextlib.suppress(Exception)


def _given(estimator: Estimator, float32_columns: frozenset[int]) -> Estimator:
    other = copy.copy(estimator)
    other.float32_columns = float32_columns
    return other


def _kept(steps: Sequence[Any], places: Sequence[int]) -> Iterator[int]:
    """Yields the columns whose fitted attributes are float32. Most of scikit-learn's steps store what they
    learn in the dtype that they were given.
    """
    for step in steps:
        if isinstance(step, ColumnTransformer):
            parts = [(steps_of(part), [places[n] for n in chosen]) for part, chosen in parts_of(step)]
            for inner, chosen in parts:
                yield from _kept(inner, chosen)
            if any(_may_cast(each) for inner, _ in parts for each in inner):
                return
        elif _may_cast(step):
            return
        elif is_passthrough(step):
            continue
        elif any(getattr(v, "dtype", None) == np.float32 for k, v in vars(step).items() if _is_learnt(k)):
            yield from places
            return


def _is_learnt(name: str) -> bool:
    """Whether an attribute is computed from the features, and so has their dtype and not the target's."""
    return name in (
        "cluster_centers_", "components_", "coef_", "mean_", "means_", "theta_", "center_", "scale_",
        "data_min_", "statistics_", "quantiles_", "_fit_X",
    )  # fmt: skip


def _may_cast(step: Any) -> bool:
    if is_passthrough(step):
        return False
    is_code = isinstance(step, FunctionTransformer) or not type(step).__module__.startswith("sklearn.")
    return is_code or getattr(step, "dtype", None) in (np.float32, "float32")


def _trees_after_steps(estimator: Estimator) -> Ensemble | None:
    *before, last = steps_of(estimator.model)
    return ensemble_of(last) if before else None


def _by_thresholds(estimator: Estimator, numeric: frozenset[int], row: Row) -> frozenset[int] | None:
    """Infers the float32 columns from XGBoost's thresholds, or returns None if they do not tell.

    The thresholds are values from the training data, and short decimals land exactly on them in only one of
    the two types.
    """
    is_xgboost = type(steps_of(estimator.model)[-1]).__module__.startswith("xgboost.")
    if not is_xgboost or not (ensemble := _trees_after_steps(estimator)):
        return None
    read = np.concatenate([tree.feature[tree.splits()] for tree in ensemble.trees])
    below = np.concatenate([tree.threshold[tree.splits()] for tree in ensemble.trees]).astype(np.float32)
    sources = trace(
        functools.partial(read_by_the_last_step, estimator), row, sorted(numeric), set(read.tolist())
    )
    rows, features, cuts, owners = [], [], [], []
    for feature, source in sources.items():
        own = np.unique(np.nextafter(below[read == feature], np.inf))[:_MAX_THRESHOLDS]
        values = source.value_for(own.astype(np.float64))
        decimals = _DIGITS - 1 - int(np.floor(np.log10(np.abs(values).max() or 1)))
        rows += [with_value(row, source.column, round(value, decimals)) for value in values.tolist()]
        features += [feature] * len(own)
        owners += [source.column] * len(own)
        cuts += own.tolist()
    owner = np.array(owners)

    def hits(float32_columns: frozenset[int]) -> Array:
        found = read_by_the_last_step(_given(estimator, float32_columns), rows)[
            np.arange(len(rows)), features
        ]
        exact = found.astype(np.float32) == np.array(cuts)
        # In a column of longer decimals a few values hit by chance, so at least half must.
        short = [n for n in numeric if (owner == n).sum() > 1 and exact[owner == n].mean() >= 0.5]
        return np.asarray(exact & np.isin(owner, short))

    wide, narrow = hits(frozenset()), hits(numeric)
    # Next to a float64 column, float32 numbers are scaled in float64. To test that case, each half of the
    # columns is made float32 in turn.
    halves = [frozenset(sorted(numeric)[start::2]) for start in (0, 1)]
    beside = np.where(np.isin(owner, list(halves[0])), hits(halves[0]), hits(halves[1]))
    some = frozenset(owner[beside & ~wide].tolist()) - frozenset(owner[wide & ~beside].tolist())
    options = {frozenset[int](): wide, numeric: narrow} | {some: hits(some)}
    best = max(options, key=lambda each: int(options[each].sum()))
    explains_all = not ((wide | narrow) & ~options[best]).any()
    return best if explains_all and (options[best] != (wide if best else narrow)).any() else None


def _type_matters(estimator: Estimator, numeric: frozenset[int], usual: Sequence[Row]) -> bool:
    rows = list(usual)
    with _unless_it_is_opaque():
        if ensemble := _trees_after_steps(estimator):
            transform = functools.partial(read_by_the_last_step, estimator)
            rows += split_probes(ensemble, estimator.columns, transform, usual).rows[:3000]
    # The values are rounded to float32 first, so that only the arithmetic differs.
    rows = [tuple(float(np.float32(v)) if n in numeric else v for n, v in enumerate(row)) for row in rows]
    with _unless_it_is_opaque():
        wide, narrow = (numbers_of(each.score(rows)) for each in (estimator, _given(estimator, numeric)))
        return not agreeing(narrow, wide, 1e-4).all()
    return False
