"""A CSV body's records, as a model of rows or a graph takes them."""

import contextlib
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from haizen.core.columns import Column, Row
from haizen.core.errors import BadInput, TooLarge
from haizen.core.settings import MAX_ROWS
from haizen.core.tensors import Array
from haizen.modalities.table.cells import read_cell, read_number
from haizen.modalities.table.csv_layout import Expected
from haizen.modalities.table.csv_reader import CsvText, Line, at_line
from haizen.modalities.table.number_rows import (
    number_rows,
    plain_numbers,
    take_only_numbers,
    takes_any_number,
)
from haizen.modalities.table.row_values import (
    Columns,
    Places,
    name_like,
    places_by_name,
    places_by_position,
    row_of,
)

_CELLS_AT_ONCE = 1 << 16
# The JSON parser is several times quicker than int() and float(), and rounds as they do.
_parse_numbers = msgspec.json.Decoder(list[int | float]).decode


def read_rows(
    text: str, columns: Columns, ignores_others: bool = False, has_header: bool | None = None
) -> Sequence[Row]:
    """Reads a CSV text as a model's rows.

    `ignores_others` is for samples: the header may then name extra columns, and a first row that may be
    either a header or a record is taken as a record.
    """
    expected = Expected.of_columns(columns)
    table = CsvText(text, expected, has_header, if_unclear=False if ignores_others else None)
    if expected.is_one_text and not ignores_others and (count := len(_named_places(table))) > 1:
        raise BadInput(
            f"the CSV has {count} columns, and the model takes one text; send one column, "
            "and quote each text that holds a delimiter"
        )
    if not columns:  # The model takes any value: a cell, or a list of them.
        kept = _named_places(table)
        values = _RowReader(table, kept, [*expected.columns] * len(kept)).rows()
        return values if len(kept) == 1 else [(list(each),) for each in values]
    try:
        # If the user has said that there is a header, a single column may have any name.
        places = (
            [0]
            if has_header and table.width == len(columns) == 1
            else _places(table, columns, ignores_others)
        )
    except BadInput as error:
        raise at_line(table.first_line, error) from None
    numbers = table.numbers() if take_only_numbers(columns) else None
    if numbers is not None and (rows := number_rows(numbers, places, columns)):
        _check_row_count(len(rows))
        return rows
    return _RowReader(table, places, columns).rows()


def read_cells(table: CsvText, dtype: str) -> list[list[Any]] | Array:
    """Reads a table for a tensor. The dtype decides between strings and numbers, so 007 can stay text."""
    kept = _named_places(table)
    is_whole = len(kept) == table.width
    if dtype.startswith("float") and (numbers := table.numbers()) is not None and not np.isnan(numbers).any():
        return numbers if is_whole else numbers[:, kept]
    has_decimal_commas = dtype != "object" and table.has_decimal_commas(kept)
    rows: list[list[Any]] = []
    for number, cells in table.records():
        try:
            table.check(cells)
            cells = cells[: table.width] if is_whole else [cells[place] for place in kept]
            rows.append(cells if dtype == "object" else _numbers(cells, has_decimal_commas))
        except BadInput as error:
            raise at_line(number, error) from None
    return rows


def _numbers(cells: list[str], has_decimal_commas: bool) -> list[int | float]:
    with contextlib.suppress(msgspec.DecodeError, UnicodeError):
        if not has_decimal_commas and len(numbers := _parse_numbers(f"[{','.join(cells)}]")) == len(cells):
            return numbers
    return [read_number(cell, has_decimal_commas) for cell in cells]


def _named_places(table: CsvText) -> list[int]:
    """Returns the positions of the named columns.

    One with an empty name, such as pandas' index, is ignored.
    """
    return [place for place, name in enumerate(table.names) if name] or list(range(table.width))


def _places(table: CsvText, columns: Columns, ignores_others: bool) -> Places:
    if not table.has_header:
        return places_by_position(table.width, columns)
    kept = _named_places(table)
    if columns[0].name:
        known = [column.name for column in columns]
        kept = [place for place in kept if not ignores_others or name_like(table.names[place], known)]
        found = places_by_name([table.names[place] for place in kept], columns)
    else:
        found = places_by_position(len(kept), columns)
    return [None if place is None else kept[place] for place in found]


def _check_row_count(rows: int) -> None:
    if rows > MAX_ROWS:
        raise TooLarge(f"the CSV body has more than {MAX_ROWS:,} rows, which is the limit")


class _RowReader:
    def __init__(self, table: CsvText, places: Places, columns: Columns) -> None:
        self._table, self._places, self._columns = table, places, columns
        self._has_decimal_commas = table.has_decimal_commas(
            place
            for place, each in zip(places, columns, strict=True)
            if place is not None and each.kind != "text"
        )
        self._read = functools.partial(read_cell, has_decimal_commas=self._has_decimal_commas)

    def rows(self) -> list[Row]:
        lines = self._table.records()
        rows: list[Row] = []
        while some := list(itertools.islice(lines, _CELLS_AT_ONCE // self._table.width + 1)):
            _check_row_count(len(rows) + len(some))
            rows += (len(some) > 8 and self._by_column(some)) or map(self._row, some)
        return rows

    def _row(self, line: Line) -> Row:
        number, cells = line
        try:
            self._table.check(cells)
            return row_of(cells, self._places, self._columns, self._read)
        except BadInput as error:
            raise at_line(number, error) from None

    def _by_column(self, lines: list[Line]) -> list[Row] | None:
        """Reads lines column by column, which is many times quicker than row by row.

        On any fault it returns None, so that `_row` can find and report the line.
        """
        try:
            for _, cells in lines:
                self._table.check(cells)
            table = list(zip(*(cells for _, cells in lines), strict=False))
            values = [
                self._column(table[place], column)
                if place is not None and column.is_used
                else [None] * len(lines)
                for place, column in zip(self._places, self._columns, strict=True)
            ]
        except BadInput:
            return None
        return list(zip(*values, strict=True))

    def _column(self, cells: Sequence[str], column: Column) -> list[Any]:
        if takes_any_number(column):
            joined = ",".join(cells)
            if self._has_decimal_commas:  # A point may then mean thousands, which `read_cell` judges.
                joined = "?" if "." in joined else ",".join([cell.replace(",", ".") for cell in cells])
            numbers = plain_numbers(joined, len(cells))
            if numbers and (column.takes_missing or None not in numbers):
                return numbers
        values = {cell: row_of([cell], [0], [column], self._read)[0] for cell in set(cells)}
        return [values[cell] for cell in cells]
