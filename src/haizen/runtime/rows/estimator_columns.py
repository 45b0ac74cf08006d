"""Find an estimator's columns, and their kinds, from the steps that read them first."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.compose import ColumnTransformer
from sklearn.feature_extraction import DictVectorizer
from sklearn.feature_extraction.text import CountVectorizer, HashingVectorizer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import FeatureUnion, Pipeline
from sklearn.preprocessing import FunctionTransformer

from haizen.core.columns import Category, Column, ColumnKind
from haizen.core.errors import SetupError

_VECTORIZERS = (CountVectorizer, HashingVectorizer)
LIBRARIES = ("sklearn.", "xgboost.", "lightgbm.")


class ColumnSurvey:
    def __init__(self, model: Any) -> None:
        # The columns whose missing values were None during fitting. The model does not treat NaN as None.
        self.missing_as_none: set[int] = set()
        # For columns of unknown kind: the categories of an encoder that reads them, or columns of the same
        # name, after other steps.
        self.hidden_categories: dict[int, list[Any]] = {}
        first = _first_reader(model)
        self.takes_a_list = isinstance(first, (*_VECTORIZERS, DictVectorizer))
        if self.takes_a_list:
            is_of_text = isinstance(first, _VECTORIZERS)
            self.columns: tuple[Column, ...] = (Column("text", "text", takes_missing=False),) * is_of_text
            return
        names = getattr(model, "feature_names_in_", None)
        count = getattr(model, "n_features_in_", 0) if names is None else len(names)
        if not count:
            raise SetupError(
                f"its {type(model).__name__} does not say what it takes: it has no n_features_in_, "
                "so serve it from a Python function"
            )
        if names is None or names[0] == "Column_0":  # LightGBM makes up this name for unnamed columns.
            names = [""] * count
        self._found = [Column(str(name), "value", is_used=False) for name in names]
        self._visit([model], range(count))
        self.columns = tuple(self._found)
        by_name = dict(_named_categories(model))
        self.hidden_categories = {
            place: categories
            for place, column in enumerate(self.columns)
            if column.kind == "value" and column.is_used and not column.categories
            if (categories := self.hidden_categories.get(place) or by_name.get(column.name))
        }

    def _visit(self, steps: Sequence[Any], places: Sequence[int]) -> None:
        """The first of `steps` reads the columns at `places`, and the others read what it gives."""
        if not steps:
            self._mark(places, "number")
            return
        step, *rest = steps
        if isinstance(step, Pipeline):
            self._visit([*(each for _, each in step.steps), *rest], places)
        elif step is None or is_passthrough(step):
            self._visit(rest, places)
        elif isinstance(step, ColumnTransformer):
            # Later steps read the columns in a new order, so all that can be learnt from them is whether they
            # need numbers.
            later = [] if all(map(_reads_numbers, rest)) else [object()]
            for part, chosen in parts_of(step):
                self._visit([part, *later], [places[each] for each in chosen])
            if rest and _has_own_categories(rest[0]):
                self._visit_passed_through(step, rest[0], places)
        elif isinstance(step, SimpleImputer):
            self._visit_imputer(step, rest, places)
        elif isinstance(step, _VECTORIZERS):
            self._mark(places, "text")
        elif len(getattr(step, "categories_", ())) == len(places):
            for place, categories in zip(places, step.categories_, strict=True):
                self._add_categories(place, categories.tolist())
        elif _has_own_categories(step):
            self._mark(places, "number")
            coded = [place for place, is_coded in zip(places, step.is_categorical_, strict=True) if is_coded]
            self._visit([step._preprocessor.named_transformers_["encoder"]], coded)
        elif members := _members(step):
            for member in members:
                self._visit([member], places)
        else:
            self._mark(places, "number" if _reads_numbers(step) else "value")
            if rest and len(getattr(rest[0], "categories_", ())) == len(places):
                for place, categories in zip(places, rest[0].categories_, strict=True):
                    self.hidden_categories[place] = categories.tolist()

    def _visit_passed_through(self, transformer: Any, booster: Any, places: Sequence[int]) -> None:
        encoder = booster._preprocessor.named_transformers_["encoder"]
        coded = dict(zip(np.flatnonzero(booster.is_categorical_).tolist(), encoder.categories_, strict=True))
        for name, part, _ in transformer.transformers_:
            chosen = transformer._transformer_to_input_indices[name] if is_passthrough(part) else ()
            for output, each in enumerate(chosen, transformer.output_indices_[name].start):
                if output in coded:
                    self._add_categories(places[each], coded[output].tolist())

    def _visit_imputer(self, step: Any, rest: Sequence[Any], places: Sequence[int]) -> None:
        if step.missing_values is None:
            self.missing_as_none.update(places)
        if rest or step.statistics_.dtype.kind == "f":
            self._visit(rest if len(step.get_feature_names_out()) == len(places) else [], places)
        else:
            self._mark(places, "value")

    def _mark(self, places: Sequence[int], kind: ColumnKind) -> None:
        for place in places:
            found = self._found[place]
            self._found[place] = replace(
                found, kind=kind if found.kind == "value" else found.kind, is_used=True
            )

    def _add_categories(self, place: int, given: list[Any]) -> None:
        if None in given and not any(isinstance(each, float) and math.isnan(each) for each in given):
            self.missing_as_none.add(place)
        plain = [each.item() if isinstance(each, np.generic) else each for each in given]
        listed = [each for each in plain if isinstance(each, str | int | float) and each == each]
        if any(isinstance(each, int) and abs(each) >= 2**53 for each in listed):
            raise SetupError(
                f"{self._found[place].title(place)} has whole numbers of 2^53 or more as categories, "
                "which float64 cannot tell apart; fit it with them as text"
            )
        categories = tuple(dict.fromkeys([*self._found[place].categories, *listed]))
        self._found[place] = Column(self._found[place].name, kind_of(categories), categories)


def kind_of(categories: Sequence[Category]) -> ColumnKind:
    types = set(map(type, categories))
    kinds: dict[type, ColumnKind] = {str: "text", bool: "boolean", int: "integer", float: "number"}
    return kinds[types.pop()] if len(types) == 1 else "number" if types == {int, float} else "value"


def is_passthrough(step: Any) -> bool:
    return step == "passthrough" or (type(step) is FunctionTransformer and step.func is None)


def parts_of(transformer: Any) -> list[tuple[Any, list[int]]]:
    """A ColumnTransformer's parts that give anything, in order, each with its columns' positions."""
    chosen = transformer._transformer_to_input_indices
    return [
        (part, list(chosen[name]))
        for name, part, _ in transformer.transformers_
        if part != "drop" and len(chosen[name])
    ]


def _has_own_categories(step: Any) -> bool:
    return type(step).__name__.startswith("HistGradientBoosting") and step.is_categorical_ is not None


def _named_categories(step: Any) -> Iterator[tuple[str, list[Any]]]:
    """Yields the column names and categories of every encoder in the step that knows those names."""
    if isinstance(step, Pipeline):
        inner = [each for _, each in step.steps]
    elif isinstance(step, ColumnTransformer):
        inner = [part for part, _ in parts_of(step)]
    else:
        inner = _members(step)
    for each in inner:
        yield from _named_categories(each)
    # After an imputer, only the pipeline has the names.
    last = inner[-1] if isinstance(step, Pipeline) else step
    names, found = getattr(step, "feature_names_in_", ()), getattr(last, "categories_", ())
    if len(names) == len(found):
        yield from zip(names, (each.tolist() for each in found), strict=True)


def _members(step: Any) -> list[Any]:
    """Returns the fitted estimators to which a meta-estimator passes its own input unchanged."""
    if not type(step).__module__.startswith("sklearn."):
        return []
    if isinstance(step, FeatureUnion):
        return [part for _, part in step.transformer_list if part != "drop"]
    if hasattr(step, "calibrated_classifiers_"):
        return [each.estimator for each in step.calibrated_classifiers_]
    if hasattr(step, "named_estimators_") or type(step).__module__ in (
        "sklearn.multioutput",
        "sklearn.multiclass",
    ):
        members = list(step.estimators_)
    else:
        names = ("best_estimator_", "regressor_", "estimator_")
        members = [getattr(step, name, None) for name in names]
        members += [step.estimator] if type(step).__name__ == "FrozenEstimator" else []
    count = getattr(step, "n_features_in_", None)
    return [each for each in members if count and getattr(each, "n_features_in_", 0) == count]


def _first_reader(model: Any) -> Any:
    if isinstance(model, Pipeline):
        return _first_reader(model.steps[0][1])
    if isinstance(model, FeatureUnion):
        return _first_reader(model.transformer_list[0][1])
    return _first_reader(model.best_estimator_) if hasattr(model, "best_estimator_") else model


def _reads_numbers(step: Any) -> bool:
    if isinstance(step, FunctionTransformer):
        return isinstance(step.func, np.ufunc)
    if _keeps_pandas_categories(step):
        raise SetupError(
            f"its {type(step).__name__} takes pandas categories inside another estimator, where their "
            "columns cannot be found; save it alone, or put an encoder before it"
        )
    is_known = type(step).__module__.startswith(LIBRARIES) and not hasattr(step, "categories_")
    return is_known and not isinstance(step, ColumnTransformer | Pipeline)


def _keeps_pandas_categories(step: Any) -> bool:
    if type(step).__module__.startswith("lightgbm."):
        return bool(step.booster_.pandas_categorical)
    booster = step.get_booster() if type(step).__module__.startswith("xgboost.") else None
    return hasattr(booster, "get_categories") and not booster.get_categories().empty()  # type: ignore[union-attr]
