"""Tables that hold nothing but numbers, read in bulk and kept as one matrix.

These readers accept only unambiguous input. For anything else they return None, and the caller reads the
table cell by cell, which accepts more and can say what is wrong.
"""

import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np

from haizen.core.columns import Column, Row
from haizen.core.tensors import Array
from haizen.serialization.progress import report_progress

LINE_END = re.compile(r"\r\n|\r|\n")

_PIECE_CHARACTERS = 1 << 19
_ROWS_AT_ONCE = 512
_WITHOUT_A_VALUE = re.compile(r"[,\s]*+")
_read_lines = functools.partial(np.loadtxt, delimiter=",", comments=None, ndmin=2)
# The JSON parser is several times quicker than float(), and rounds as it does.
_parse_numbers = msgspec.json.Decoder(list[float | None]).decode


class NumberRows(Sequence[Row]):
    """Rows held as one float64 matrix, which a graph reads without conversion. NaN is a missing value."""

    def __init__(self, matrix: Array) -> None:
        self.matrix = matrix

    def __len__(self) -> int:
        return len(self.matrix)

    def __getitem__(self, rows: Any) -> Any:
        return NumberRows(self.matrix[rows]) if isinstance(rows, slice) else _tuples(self.matrix[[rows]])[0]

    def __iter__(self) -> Iterator[Row]:
        for start in range(0, len(self), _ROWS_AT_ONCE):
            yield from _tuples(self.matrix[start : start + _ROWS_AT_ONCE])


def _tuples(matrix: Array) -> list[Row]:
    missing = np.isnan(matrix)
    return list(map(tuple, (np.where(missing, np.array(None), matrix) if missing.any() else matrix).tolist()))


def takes_any_number(column: Column) -> bool:
    return column.kind == "number" and not column.categories


def take_only_numbers(columns: Sequence[Column]) -> bool:
    return bool(columns) and all(takes_any_number(each) or not each.is_used for each in columns)


def number_rows(table: Array, places: Sequence[int | None], columns: Sequence[Column]) -> NumberRows | None:
    """`places` says where each of the model's columns is in the table."""
    if table.dtype.kind not in "biuf" or not take_only_numbers(columns):
        return None
    is_in_order = list(places) == list(range(table.shape[1])) and all(each.is_used for each in columns)
    matrix = (table if is_in_order else table[:, [place or 0 for place in places]]).astype(
        np.float64, order="C", copy=False
    )
    if not is_in_order:
        matrix[:, [not each.is_used for each in columns]] = np.nan
    needs_a_value = [each.is_used and not each.takes_missing for each in columns]
    if np.isinf(matrix).any() or np.isnan(matrix).any(axis=0, where=needs_a_value).any():
        return None
    return NumberRows(matrix)


def plain_numbers(cells: str, count: int) -> list[float | None] | None:
    """Parses `count` comma-separated cells, or returns None. An empty cell, NA or NaN becomes None."""
    try:
        try:
            numbers = _parse_numbers(f"[{cells}]")
        except msgspec.DecodeError:
            numbers = _parse_numbers(f"[{_with_gaps_as('null', cells)}]")
    except (msgspec.DecodeError, UnicodeError):
        return None
    return numbers if len(numbers) == count else None


def pieces_of(text: str, start: int = 0, stop: int | None = None) -> Iterator[str]:
    """Yields the text in large pieces that end at line ends, and reports progress between them."""
    stop = len(text) if stop is None else stop
    while start < stop:
        found = LINE_END.search(text, start + _PIECE_CHARACTERS, stop)
        end = found.end() if found else stop
        yield text[start:end]
        if (start := end) < stop:
            report_progress()


def number_table(text: str, start: int, stop: int, delimiter: str, width: int) -> Array | None:
    """The CSV lines from `start` to `stop`, as float64 with NaN for what is missing."""
    if delimiter != "," and text.find(",", start) >= 0:
        return None
    # Each cell takes at least one character, which bounds the rows. Rows that are never filled take no
    # memory.
    table, count = np.empty((len(text) // width + 1, width)), 0
    for piece in pieces_of(text, start, stop):
        piece = piece if delimiter == "," else piece.replace(delimiter, ",")
        piece = piece.replace("\r\n", "\n").replace("\r", "\n") if "\r" in piece else piece
        lines = piece.removesuffix("\n").split("\n")
        if any(map(_WITHOUT_A_VALUE.fullmatch, lines)):
            return None
        try:
            try:
                part = _read_lines(lines)
            except ValueError:
                part = _read_lines([_with_gaps_as("nan", line) for line in lines])
        except ValueError:
            return None
        if part.shape != (len(lines), width):
            return None
        table[count : count + len(part)] = part
        count += len(part)
    return table[:count] if count else None


def _with_gaps_as(word: str, cells: str) -> str:
    cells = f",{cells},".replace(",,", ",NA,").replace(",,", ",NA,")[:-1].replace(", NA", ",NA")
    return cells.replace(",NaN", f",{word}").replace(",nan", f",{word}").replace(",NA", f",{word}")[1:]
