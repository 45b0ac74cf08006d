"""A CSV body's lines, as cells."""

import csv
import io
import re
from collections.abc import Iterator

from haizen.core.errors import BadInput, one_line
from haizen.modalities.table.number_rows import LINE_END, pieces_of

Line = tuple[int, list[str]]  # Its number, and its cells.


def without_empty_end(text: str, delimiter: str) -> str:
    """A spreadsheet saves cleared rows below a table as bare delimiters. They are no records."""
    blanks, tail = f" \t\r\n{delimiter}", text[-4096:]  # Stripping all of a large text would copy it.
    end = len(text) - len(tail) + len(kept) if (kept := tail.rstrip(blanks)) else len(text.rstrip(blanks))
    found = LINE_END.search(text, end)  # What ends the last row is its own.
    return text[: found.end() if found else None] if end else ""


def first_filled_line(text: str, start: int, delimiter: str) -> int:
    """Where the first line from `start` on begins that has more than spaces and delimiters."""
    if text[start : start + 1].isalnum():
        return start
    end = re.compile(rf"[ \t\r\n{re.escape(delimiter)}]*").match(text, start).end()  # type: ignore[union-attr]
    return max(start, text.rfind("\n", start, end) + 1, text.rfind("\r", start, end) + 1)


def is_empty(cells: list[str]) -> bool:
    return not any(map(str.strip, cells))


class Lines:
    """Each pass parses the text again, since a large table's cells would take ten times its size."""

    def __init__(self, text: str, start: int, delimiter: str, skips_spaces: bool) -> None:
        self._text, self._start, self._delimiter, self._skips_spaces = text, start, delimiter, skips_spaces

    def __iter__(self) -> Iterator[Line]:
        text, start = self._text, self._start
        source = (line for piece in pieces_of(text, start) for line in io.StringIO(piece, newline=""))
        reader = csv.reader(
            source, delimiter=self._delimiter, strict=True, skipinitialspace=self._skips_spaces
        )
        number = first = 1 + (
            start and text.count("\n", 0, start) + text.count("\r", 0, start) - text.count("\r\n", 0, start)
        )
        try:
            for cells in reader:
                yield number, cells
                number = first + reader.line_num
        except csv.Error as error:
            raise BadInput(
                f"line {number} is not valid CSV ({one_line(error)}); is a quote left open?"
            ) from None
