"""Rows from named tensors: one tensor for each column, or one that holds the whole table."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from haizen.core.columns import Column, Row
from haizen.core.errors import BadInput
from haizen.core.settings import MAX_ROWS
from haizen.core.tensors import Array, Tensors
from haizen.modalities.table.cells import read_cell
from haizen.modalities.table.number_rows import NumberRows, number_rows
from haizen.modalities.table.row_values import (
    Columns,
    as_lists,
    each_row,
    name_like,
    places_by_name,
    places_by_position,
    row_of,
)
from haizen.serialization.bounds import check_count
from haizen.serialization.json_bodies import parse_body
from haizen.serialization.text import decode_text

_FEW_VALUES = 64  # For fewer values, reading in bulk costs more than it saves.


def rows_in(tensors: Tensors, columns: Columns) -> Sequence[Row]:
    if not tensors or not all(array.size for array in tensors.values()):
        raise BadInput("the request has no row")
    name, first = next(iter(tensors.items()))
    is_whole = len(tensors) == 1 and not name_like(name, (column.name for column in columns if column.name))
    if is_whole and not columns:
        return each_row(
            as_lists(name, first.reshape(first.shape or 1), ()), lambda item: (_whole_value(item),)
        )
    if columns and (rows := _in_bulk(tensors, is_whole, columns)):
        return rows
    if is_whole:
        table = _table(name, first, columns)
        places = places_by_position(len(table[0]), columns)
    elif not columns:
        raise BadInput(f"the model takes one input; got {len(tensors)}")
    else:
        places = places_by_name(list(tensors), columns)
        table = _side_by_side(tensors)
    return each_row(table, lambda values: row_of(values, places, columns, _read))


def _in_bulk(tensors: Tensors, is_whole: bool, columns: Columns) -> NumberRows | None:
    arrays = list(tensors.values())
    first = arrays[0]
    if first.size * len(arrays) <= _FEW_VALUES or len(first if first.ndim else ()) > MAX_ROWS:
        return None
    if is_whole:
        return (
            number_rows(first, places_by_position(first.shape[1], columns), columns)
            if first.ndim == 2 and first.shape[1] <= len(columns)
            else None
        )
    if any(
        each.shape not in ((first.size,), (first.size, 1)) or each.dtype.kind not in "biuf" for each in arrays
    ):
        return None
    return number_rows(
        np.column_stack([each.astype(np.float64) for each in arrays]),
        places_by_name(list(tensors), columns),
        columns,
    )


def _table(name: str, array: Array, columns: Columns) -> list[Any]:
    if array.ndim > 2:
        raise BadInput(f"input {name[:80]!r} has shape {list(array.shape)}; expected [?, {len(columns)}]")
    if array.ndim < 2:
        array = array.reshape((-1, 1) if len(columns) == 1 else (1, -1))
    return list(as_lists(name, array, columns))


def _side_by_side(tensors: Tensors) -> list[Any]:
    for name, array in tensors.items():
        if array.size != (len(array) if array.ndim else 1):
            raise BadInput(f"input {name!r} has shape {list(array.shape)}; expected [?], one value a row")
        check_count(array.size, MAX_ROWS, "rows")
    if len({array.size for array in tensors.values()}) > 1:
        sizes = ", ".join(f"{name!r} has {array.size}" for name, array in list(tensors.items())[:12])
        raise BadInput(f"each input needs one value for each row; {sizes}")
    return list(zip(*(array.ravel().tolist() for array in tensors.values()), strict=True))


def _read(value: Any, column: Column) -> Any:
    """Parses a string as a CSV cell, since only a tensor of strings can hold a row of text and numbers."""
    value = decode_text(value) if isinstance(value, bytes) else value
    return read_cell(value, column) if isinstance(value, str) else value


def _whole_value(item: Any) -> Any:
    return parse_body(item) if isinstance(item, bytes) else item
