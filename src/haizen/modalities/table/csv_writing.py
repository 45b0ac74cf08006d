"""CSV that is safe to open in a spreadsheet. Every CSV that haizen writes goes through `csv_line`."""

import re
from collections.abc import Iterable
from typing import Any

from haizen.modalities.table.cells import is_number

# Spreadsheets in East Asian locales also start a formula with the full-width signs. A cell of signs alone,
# such as the label "+", is not a formula.
_FORMULA = re.compile(r"\s*[=+@\uff1d\uff0b\uff0d\uff20-](?![+-]*\Z)")
# Many locales split on semicolons, and some imports on tabs.
_NEEDS_QUOTES = re.compile(r'[,;\t"\r\n]')


def without_formula(text: str) -> str:
    """Puts an apostrophe before text that a spreadsheet would run. A number such as -1 stays as it is."""
    return f"'{text}" if _FORMULA.match(text) and not is_number(text) else text


def csv_line(cells: Iterable[Any]) -> str:
    """One row, with its line end. Numbers are written as Python writes them."""
    written = [_quoted(without_formula(cell)) if isinstance(cell, str) else str(cell) for cell in cells]
    # Readers skip an empty line, which would pair every later answer with the wrong row.
    return (",".join(written) or '""') + "\n"


def _quoted(text: str) -> str:
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text
