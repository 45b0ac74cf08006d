"""CSV and JSON Lines bodies, as people and their tools write them."""

import json
import re
from typing import Any

import numpy as np

from haizen.core.errors import BadInput
from haizen.core.tensors import Array
from haizen.modalities.table.csv_lines import Lines, is_empty, without_empty_end
from haizen.modalities.table.number_rows import number_table
from haizen.serialization.bounds import MAX_GRAPH_INSTANCES, check_count, check_csv, check_json
from haizen.serialization.json_bodies import without_repeats
from haizen.serialization.progress import report_progress
from haizen.serialization.text import preview, reading_json, with_whole_characters

_SPACE = re.compile(r"\s*")
_FIRST_LINE = re.compile(r"\s*([^\r\n]*)")
_SMALL_CHARACTERS = 2000  # Up to here, reading in bulk costs more than it saves.
_ROWS_AT_ONCE = 128
_decoder = json.JSONDecoder(object_pairs_hook=without_repeats)


def read_csv(text: str) -> list[list[str]]:
    """Rows of equal length. Blank lines at either end, and bare commas at the bottom, are no rows."""
    check_csv(text, ",", _width_of(text))
    rows = [cells for _, cells in Lines(without_empty_end(text, ",").lstrip("\r\n"), 0, ",", True)]
    if not rows:
        raise BadInput("the CSV body has no row")
    for number, row in enumerate(rows, 1):
        # Skipping an empty one would pair every later answer with the wrong row.
        if len(row) != len(rows[0]):
            raise BadInput(f"CSV row {number} has {len(row)} columns; the first has {len(rows[0])}")
        if len(row) > 1 and is_empty(row):
            raise BadInput(f"CSV row {number} has nothing but commas; remove it")
    return rows


def read_floats(text: str) -> Array | None:
    """A large table of plain numbers, in bulk. Any other gives None, and is for `read_csv` to judge."""
    if len(text) <= _SMALL_CHARACTERS:
        return None
    check_csv(text, ",", width := _width_of(text))
    table = number_table(without_empty_end(text, ","), 0, ",", width)
    return None if table is None or np.isnan(table).any() else table


def _width_of(text: str) -> int:
    return text.count(",", *_FIRST_LINE.match(text).span(1)) + 1  # type: ignore[union-attr]


def as_numbers(rows: list[list[str]]) -> list[list[int | float]]:
    numbers = []
    for number, row in enumerate(rows, 1):
        if not number % _ROWS_AT_ONCE:
            report_progress()
        numbers.append([_number(cell, number) for cell in row])
    return numbers


def _number(cell: str, row: int) -> int | float:
    try:
        if "_" not in cell:  # Python reads 1_000 as a number, and nothing else does.
            return int(cell) if cell.strip().lstrip("+-").isdigit() else float(cell)
    except ValueError:
        pass
    hint = "; columns are separated by commas" if ";" in cell or "\t" in cell else ""
    hint = hint or ("; send no title row" if row == 1 else "")
    raise BadInput(f"CSV row {row} has {preview(cell)} where a number is expected{hint}")


def read_json_values(text: str) -> list[Any]:
    """One JSON value, or several in a row."""
    check_json(text)
    text = with_whole_characters(text)
    values, position = [], 0
    with reading_json():
        while (position := _SPACE.match(text, position).end()) < len(text):  # type: ignore[union-attr]
            value, position = _decoder.raw_decode(text, position)
            values.append(value)
            check_count(len(values), MAX_GRAPH_INSTANCES, "lines or more")
            if not len(values) % _ROWS_AT_ONCE:
                report_progress()
    return values
