"""The cells of a CSV file, as people and their tools write them."""

import re
from typing import Any

from haizen.core.columns import Column
from haizen.core.errors import BadInput
from haizen.serialization.text import preview

_NUMBER = re.compile(
    r"[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?|[+-]?(inf|infinity|nan)", re.IGNORECASE | re.ASCII
)
_WITH_A_COMMA = re.compile(r"[+-]?\d+,\d+([eE][+-]?\d+)?", re.ASCII)
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}", re.ASCII)
_MISSING = frozenset(("", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None"))
_BOOLEANS = {"true": True, "false": False}


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell) or _WITH_A_COMMA.fullmatch(cell))


def is_words(cell: str) -> bool:
    """Whether a cell is text that a numeric column could not hold: no number, boolean or missing value."""
    text = cell.strip()
    return not (is_number(text) or text in _MISSING or text.lower() in _BOOLEANS)


def has_decimal_comma(cell: str, delimiter: str) -> bool:
    """Whether a cell certainly has a decimal comma. Unless the delimiter is ";", 1,234 may mean thousands."""
    return bool(_WITH_A_COMMA.fullmatch(cell) and (delimiter == ";" or not _MAYBE_THOUSANDS.fullmatch(cell)))


def read_number(cell: str, has_decimal_commas: bool) -> int | float:
    text = cell.strip()
    if has_decimal_commas and "." in text and _MAYBE_THOUSANDS.fullmatch(text):
        raise BadInput(f"{preview(cell)} may mean thousands, since this file has decimal commas")
    if has_decimal_commas and _WITH_A_COMMA.fullmatch(text):
        text = text.replace(",", ".")
    if not _NUMBER.fullmatch(text) or len(text) > 400:
        raise BadInput(f"expected a number; got {preview(cell)}" if text else "a cell is empty")
    return int(text) if text.lstrip("+-").isdigit() else float(text)


def read_value(cell: str, has_decimal_commas: bool) -> Any:
    """Reads a cell of unknown type as a number or else as text. A leading zero, as in 007, makes it text."""
    text = cell.strip()
    is_a_name = re.match(r"0\d", text) or not any(map(str.isdigit, text))
    return read_number(cell, has_decimal_commas) if is_number(text) and not is_a_name else cell


def read_cell(cell: str, column: Column, has_decimal_commas: bool = False) -> Any:
    """Converts a cell for its column. A cell that does not fit stays text, for the row's check to refuse."""
    text = cell.strip()
    if column.kind == "text":
        if not column.categories:
            return cell if cell or not column.takes_missing else None
        return cell if cell in column.codes else None if text in _MISSING - column.codes.keys() else text
    if text in _MISSING:
        return None
    if text.lower() in _BOOLEANS:
        return _BOOLEANS[text.lower()]
    if not is_number(text):
        return cell
    try:
        return (read_value if column.kind == "value" else read_number)(cell, has_decimal_commas)
    except BadInput as error:
        raise BadInput(f"is unclear: {error}") from None
