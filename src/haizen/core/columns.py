"""The columns of a model that takes rows."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

# A "value" is any JSON value: the model's files do not say what it is.
ColumnKind = Literal["number", "integer", "text", "boolean", "value"]
Category = str | bool | int | float
# What a model gives for one row.
Answer = Literal["classes", "number", "integer", "numbers", "value"]

# Under this key, `Description.schemas` holds the objective of a bare XGBoost booster. The value is empty for
# other models, and None if it is unknown.
OBJECTIVE_KEY = "objective"
# Under this key, it holds whether the booster's file has the name that SageMaker's built-in XGBoost uses.
BUILT_IN_XGBOOST_KEY = "is_built_in_xgboost"

# One value for each column, in the model's order. None is a missing value.
Row = tuple[Any, ...]


@dataclass(frozen=True)
class Column:
    name: str  # Empty if the model knows its columns only by position.
    kind: ColumnKind = "number"
    categories: tuple[Category, ...] = ()
    takes_unseen: bool = True  # Whether the column takes a value that is not among its categories.
    takes_missing: bool = True
    is_used: bool = True  # A request may leave out a column that the model does not use.

    @functools.cached_property
    def codes(self) -> dict[Category, int]:
        return {category: code for code, category in enumerate(self.categories)}

    def title(self, position: int) -> str:
        """Returns how an error message names this column."""
        return f"column {self.name!r}" if self.name else f"column {position + 1}"


def with_names(columns: tuple[Column, ...], names: Sequence[str]) -> tuple[Column, ...]:
    """Names the columns of a model that was fitted on an array, so that a header can reorder them."""
    # pandas numbers the columns of a table that has no names. As names, they would make a row "1,0" a header.
    are_positions = list(names) == [str(position) for position in range(len(names))]
    if are_positions or len(names) != len(columns) or any(each.name for each in columns):
        return columns
    return tuple(replace(column, name=name) for column, name in zip(columns, names, strict=True))
