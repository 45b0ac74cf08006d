"""Rows from JSON values and from arrays. docs/models/tables.md describes each form."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from haizen.core.columns import Column, Row
from haizen.core.errors import BadInput
from haizen.core.settings import MAX_ROWS
from haizen.core.strict import hint
from haizen.serialization.bounds import check_as_lists, check_count, check_values
from haizen.serialization.instances import each_instance
from haizen.serialization.text import decode_text, preview

Columns = Sequence[Column]
Places = Sequence[int | None]  # Where each of the model's columns is among a row's values.
# Turns a value, as its protocol spells it, into the one that JSON would hold.
Reader = Callable[[Any, Column], Any]

_LISTED_CATEGORIES = 20
_EXPECTED = {
    "number": "a number",
    "integer": "a whole number",
    "text": "text",
    "boolean": "true or false",
    "value": "a value",
}


def to_instance(value: Any, columns: Columns) -> Row | list[Row]:
    """One row, or a list of rows for a table. A model with no columns takes any value, whole."""
    if hasattr(value, "to_dict") and hasattr(value, "iloc"):
        value = _from_pandas(value, columns)
    elif isinstance(value, np.ndarray | np.generic):
        value = as_lists("the array", value, columns)
    if not columns:
        return (value,)
    if not is_table(value, columns):
        return to_row(value, columns)
    return each_row(value, lambda item: to_row(item, columns))


def as_lists(name: str, array: Any, columns: Columns) -> Any:
    """Converts an array to lists, within the size limits.

    A table of the model's width is limited only by its number of rows.
    """
    if array.ndim > 1:
        check_count(len(array), MAX_ROWS, "rows")
    if array.shape[1:] != (len(columns),):
        check_as_lists(name, array.shape)
        check_values(array.size, f"input {name[:80]!r}", "values")
    return array.tolist()


def is_table(value: Any, columns: Columns) -> bool:
    """Whether a value is a list of rows, and not the values of one row."""
    if not isinstance(value, list | tuple) or not value or not columns:
        return False
    if len(columns) == 1 and len(value) > 1 and columns[0].kind == "text":
        return True  # This is safe only for text: a list of numbers might be one row that is too wide.
    if columns[0].kind == "value" and isinstance(value[0], dict):
        return any(column.name in value[0] for column in columns)
    return all(isinstance(item, list | tuple | dict | np.ndarray) for item in value[: len(columns)])


def each_row(items: Sequence[Any], read: Callable[[Any], Row]) -> list[Row]:
    check_count(len(items), MAX_ROWS, "rows")
    return each_instance(items, read)


def to_row(value: Any, columns: Columns) -> Row:
    if not columns:
        return (value,)
    if isinstance(value, Mapping):
        return row_of(list(value.values()), places_by_name(list(value), columns), columns)
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return row_of(value, places_by_position(len(value), columns), columns)
    if sum(column.is_used for column in columns) == 1:
        return row_of([value], places_by_position(1, columns), columns)
    raise BadInput(f"a row is an object or a list of {_listed(columns)}; got {preview(value)}")


def row_of(values: Sequence[Any], places: Places, columns: Columns, read: Reader | None = None) -> Row:
    row: list[Any] = []
    for position, (column, place) in enumerate(zip(columns, places, strict=True)):
        if place is None or not column.is_used:
            row.append(None)
            continue
        try:
            row.append(_checked(read(values[place], column) if read else values[place], column))
        except BadInput as error:
            raise BadInput(f"{column.title(position)} {error}") from None
    return tuple(row)


def places_by_position(count: int, columns: Columns) -> Places:
    if count == len(columns):
        return range(count)
    if count != sum(column.is_used for column in columns):
        raise BadInput(f"the row has {count} values, and the model takes {_listed(columns)}")
    places = iter(range(count))
    return [next(places) if column.is_used else None for column in columns]


def places_by_name(names: Sequence[Any], columns: Columns) -> Places:
    known = [column.name for column in columns]
    if not known[0]:
        raise BadInput(f"the model's columns have no names, so a row is a list of {len(columns)} values")
    if names == known:
        return range(len(known))
    places: dict[str, int] = {}
    exact = set(known)
    for place, given in enumerate(names):
        name = given if given in exact else name_like(str(given), known)
        if name is None:
            raise BadInput(
                f"there is no column {str(given)[:60]!r}; {hint(str(given), known[:50], 'columns')}"
            )
        if places.setdefault(name, place) != place:
            raise BadInput(f"column {name!r} is given twice")
    if missing := [each.name for each in columns if each.is_used and each.name not in places]:
        more = f" and {len(missing) - 1} more are" if missing[1:] else " is"
        raise BadInput(f"column {missing[0]!r}{more} missing")
    return [places.get(name) for name in known]


def name_like(given: str, names: Iterable[str]) -> str | None:
    """Returns the only name that matches `given` apart from case and spaces, or None.

    LightGBM, for one, stores a space as "_".
    """
    folded = _folded(given)
    alike = [name for name in names if _folded(name) == folded]
    return given if given in alike else alike[0] if len(alike) == 1 else None


def _folded(name: str) -> str:
    return "_".join(name.casefold().split())


def _listed(columns: Columns) -> str:
    names = ", ".join(column.name for column in columns[:12]) + ", ..." * (len(columns) > 12)
    return f"{len(columns)} column{'s' * (len(columns) > 1)}" + f": {names}" * bool(columns[0].name)


def _checked(value: Any, column: Column) -> Any:
    if type(value) is float and column.kind == "number" and math.isfinite(value) and not column.categories:
        return value
    if isinstance(value, np.generic | np.ndarray):
        value = as_lists(column.name, value, ())
    if isinstance(value, bytes):
        value = decode_text(value)
    is_spelled_nan = value == "NaN" and column.kind in ("number", "integer")
    if value is None or is_spelled_nan or (isinstance(value, float) and math.isnan(value)):
        if not column.takes_missing:
            raise BadInput("has no value, and the model needs one")
        return None
    value = _of_its_kind(value, column)
    if column.kind == "number" and column.categories and value not in column.codes and abs(value) < 1e38:
        narrow = np.float32(value)  # A float32 category is written as its shortest decimal, such as 0.3.
        value = float(narrow) if float(narrow) in column.codes and float(str(narrow)) == value else value
    if not column.takes_unseen and value not in column.codes:
        known = map(str, column.categories[:_LISTED_CATEGORIES])
        raise BadInput(f"has no category {preview(value)}; {hint(str(value), known, 'categories')}")
    return value


def _of_its_kind(value: Any, column: Column) -> Any:
    kind = column.kind
    if kind == "value":
        return value
    if kind == "text" and isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError:
            raise BadInput("holds half of a surrogate pair") from None
        return value
    if kind != "text" and isinstance(value, int | float):
        if not abs(value) <= 1.7976931348623157e308:
            raise BadInput(f"takes a finite number; got {preview(value)}")
        if kind == "number":
            return float(value)
        if kind == "boolean" and value in (0, 1):
            return bool(value)
        if kind == "integer" and value == int(value):
            return int(value)
    raise BadInput(f"takes {_EXPECTED[kind]}; got {preview(value)}")


def _from_pandas(table: Any, columns: Columns) -> Any:
    plain = table.astype(object).where(table.notna(), None)
    names = list(table.columns if table.ndim == 2 else table.index)
    is_named = bool(columns and columns[0].name)
    if is_named and len(columns) > 1 and {*map(str, names)} <= {column.name for column in columns}:
        names = list(map(str, names))  # XGBoost and LightGBM keep whole-number labels as text.
        plain = plain.set_axis(names, axis=table.ndim - 1)
    if columns and not (is_named and any(isinstance(name, str) for name in names)):
        if len(columns) > 1 and all(type(name) is int for name in names) and names != sorted(names):
            raise BadInput(
                f"the columns' labels, {preview(names)}, are out of order, and the model goes by position; "
                "sort them, or give its to_numpy()"
            )
        return plain.to_numpy().tolist()
    if len(set(names)) != len(names):
        raise BadInput(f"column {next(name for name in names if names.count(name) > 1)!r} is given twice")
    return plain.to_dict("records") if table.ndim == 2 else plain.to_dict()
