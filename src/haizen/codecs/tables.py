"""CSV and JSON Lines bodies, as people and their tools write them."""

import csv
import io
import json
import re
from typing import Any

from haizen.codecs.bounds import MAX_GRAPH_INSTANCES, check_count, check_csv, check_json
from haizen.codecs.text import preview, reading_json, with_whole_characters
from haizen.core.errors import BadInput, one_line

_SPACE = re.compile(r"\s*")


def read_csv(text: str) -> list[list[str]]:
    """Rows of equal length. Blank lines at either end are no rows."""
    first = _SPACE.match(text).end()  # type: ignore[union-attr]
    check_csv(text, ",", text.count(",", first, text.find("\n", first) + 1) + 1)
    try:
        rows = list(
            csv.reader(io.StringIO(_without_blank_ends(text), newline=""), strict=True, skipinitialspace=True)
        )
    except csv.Error as error:
        raise BadInput(f"not valid CSV: {one_line(error)}") from None
    if not rows:
        raise BadInput("the CSV body has no row")
    for number, row in enumerate(rows, 1):
        if len(row) != len(rows[0]):
            # Skipping an empty one would pair every later answer with the wrong row.
            raise BadInput(f"CSV row {number} has {len(row)} columns; the first has {len(rows[0])}")
    return rows


def _without_blank_ends(text: str) -> str:
    """Spaces that end the last row are its own."""
    end = len(text.rstrip())
    return (text[:end] + re.split("[\r\n]", text[end:], maxsplit=1)[0]).lstrip("\r\n") if end else ""


def as_numbers(rows: list[list[str]]) -> list[list[int | float]]:
    return [[_number(cell, number) for cell in row] for number, row in enumerate(rows, 1)]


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
    decoder, values, position = json.JSONDecoder(), [], 0
    with reading_json():
        while (position := _SPACE.match(text, position).end()) < len(text):  # type: ignore[union-attr]
            value, position = decoder.raw_decode(text, position)
            values.append(value)
            check_count(len(values), MAX_GRAPH_INSTANCES, "lines or more")
    return values
