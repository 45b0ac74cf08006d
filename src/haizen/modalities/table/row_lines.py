"""Rows from the lines of a CSV body, once its delimiter and header are settled."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from haizen.core.columns import Column, Row
from haizen.core.errors import BadInput, TooLarge
from haizen.core.settings import MAX_ROWS
from haizen.modalities.table.cells import has_decimal_comma, read_cell
from haizen.modalities.table.csv_lines import Line, is_empty
from haizen.modalities.table.number_rows import (
    plain_numbers,
    takes_any_number,
)
from haizen.modalities.table.row_values import Columns, Places, row_of

_CELLS_AT_ONCE = 1 << 16


def check_row_count(rows: int) -> None:
    if rows > MAX_ROWS:
        raise TooLarge(f"the CSV body has more than {MAX_ROWS:,} rows, which is the limit")


def has_decimal_commas_in(lines: Iterable[Line], places: Places, columns: Columns, delimiter: str) -> bool:
    numeric = [p for p, each in zip(places, columns, strict=True) if p is not None and each.kind != "text"]
    return bool(numeric) and any(
        "," in cells[place] and has_decimal_comma(cells[place].strip(), delimiter)
        for _, cells in itertools.islice(lines, MAX_ROWS)
        if "," in "".join(cells)
        for place in numeric
        if place < len(cells)
    )


class RowReader:
    def __init__(self, places: Places, columns: Columns, width: int, has_decimal_commas: bool) -> None:
        self._places, self._columns, self._width = places, columns, width
        self._has_decimal_commas = has_decimal_commas
        self._read = functools.partial(read_cell, has_decimal_commas=has_decimal_commas)

    def rows(self, lines: Iterable[Line]) -> list[Row]:
        rows: list[Row] = []
        while some := list(itertools.islice(lines, _CELLS_AT_ONCE // self._width + 1)):
            check_row_count(len(rows) + len(some))
            rows += (len(some) > 8 and self._by_column(some)) or map(self._row, some)
        return rows

    def _check(self, cells: list[str]) -> None:
        if not cells or (self._width > 1 and is_empty(cells)):
            advice = "; remove it, or write NA in its cells" if len(cells) > 1 else ""
            raise BadInput(f"it is empty{advice}")
        if len(cells) < self._width or not is_empty(cells[self._width :]):
            raise BadInput(f"it has {len(cells)} cells, and the first has {self._width}")

    def _row(self, line: Line) -> Row:
        number, cells = line
        try:
            self._check(cells)
            return row_of(cells, self._places, self._columns, self._read)
        except BadInput as error:
            raise BadInput(f"CSV line {number}: {error}") from None

    def _by_column(self, lines: list[Line]) -> list[Row] | None:
        """Many times quicker than row by row. None if there is a fault, whose line that way then finds."""
        try:
            for _, cells in lines:
                self._check(cells)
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
