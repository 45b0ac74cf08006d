"""The one reader of CSV, for requests, samples and batch jobs. Python's `csv` splits the cells.

No line is scored or skipped on a guess, since a client pairs answers with rows by their order.
"""

import csv
import functools
import io
import itertools
import re
from collections.abc import Callable, Iterable, Iterator

from haizen.core.errors import BadInput, one_line
from haizen.core.tensors import Array
from haizen.modalities.table.cells import has_decimal_comma
from haizen.modalities.table.csv_layout import (
    Dialect,
    Expected,
    count_titles,
    filled_width,
    find_dialect,
    is_a_header,
    usual_width,
)
from haizen.modalities.table.number_rows import LINE_END, number_table, pieces_of
from haizen.serialization.bounds import check_csv
from haizen.serialization.text import preview

Line = tuple[int, list[str]]  # A line's number, counted from 1, and its cells. An empty row has no cells.

# The limit bounds the work, since each column is compared with every name of the model's.
_MAX_OTHER_COLUMNS = 10_000
_SMALL_CHARACTERS = 2000  # For a shorter text, reading in bulk costs more than it saves.
_TAIL_CHARACTERS = 100_000
_FIRST_LINE = re.compile(r"\s*+[^\r\n]*")
_SAY_WHICH = "say header=absent or header=present in the query or the content type"


class CsvTable:
    """A CSV file's header and records. Only the first lines are held, since cells take ten times their size.

    Every method raises BadInput for what it cannot read.
    """

    def __init__(
        self,
        open_lines: Callable[[], Iterable[str]],
        expected: Expected,
        dialect: Dialect,
        has_header: bool | None = None,
        if_unclear: bool | None = None,
        advice: str = _SAY_WHICH,
    ) -> None:
        """`open_lines` gives the file's lines from the top, with their ends, each time that it is called.

        `has_header` is what the user said. If it is None, the first row must show whether it is a header.
        Failing that, `if_unclear`, a platform's own convention, decides. If that is None too, the error gives
        `advice`.
        """
        self._open_lines, self._dialect = open_lines, dialect
        head: list[Line] = []
        filled: list[Line] = []
        self._whole: list[Line] | None = head  # A short file is kept whole, so that it is parsed only once.
        for line in self._parse():
            head.append(line)
            filled += [line] if line[1] else []
            if len(filled) > dialect.sampled:
                self._whole = None
                break
        if not filled:
            raise BadInput("the CSV has no row")
        rows = [cells for _, cells in filled]
        if (width := filled_width(rows[0])) > (expected.width or width) + _MAX_OTHER_COLUMNS:
            raise BadInput(
                f"CSV line {filled[0][0]} has {width:,} cells, and the model takes {expected.width:,}"
            )
        titles = count_titles(rows, expected, has_header)
        self.titles, rows = [cells[0] for cells in rows[:titles]], rows[titles:]
        self.first_line = filled[titles][0]  # The line of the header, or else of the first record.
        if has_header is None and (has_header := is_a_header(rows, expected)) is None:
            if if_unclear is None and len(rows) > 1:
                shown = preview(", ".join(rows[0]))
                raise BadInput(f"CSV line {self.first_line}: {shown} may be a header or a record; {advice}")
            has_header = if_unclear
        self.has_header = bool(has_header)
        self._start = head.index(filled[titles]) + 1 if has_header else 0
        self._first_record = head[self._start][0] if len(head) > self._start else 0
        width = len(rows[0]) if has_header else usual_width(rows, expected)
        self.width = self._without_empty_columns(width, rows, expected)
        self.names = [cell.strip() for cell in rows[0][: self.width]] if has_header else []

    def _parse(self) -> Iterator[Line]:
        """Yields the lines, with each run of empty rows as one empty Line.

        Empty rows at the end are dropped, since a spreadsheet saves cleared rows that way.
        """
        delimiter, skips_spaces, top, _ = self._dialect
        number, gap, has_begun, text = top + 1, 0, False, ""
        lines = ((text := line) for line in itertools.islice(self._open_lines(), top, None))
        reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=skips_spaces)
        try:
            for cells in reader:
                # A writer quotes a lone empty cell to tell it from a blank line.
                if any(map(str.strip, cells)) or (len(cells) == 1 and '"' in text):
                    if gap:
                        yield gap, []
                    yield number, cells
                    gap, has_begun = 0, True
                elif not gap and (has_begun or len(cells) > 1):
                    gap = number
                number = top + reader.line_num + 1
        except csv.Error as error:
            raise BadInput(
                f"line {number} is not valid CSV ({one_line(error)}); is a quote left open?"
            ) from None

    def _without_empty_columns(self, width: int, rows: list[list[str]], expected: Expected) -> int:
        """Returns the width without trailing empty columns, as some tools end lines with a delimiter."""
        if (needed := expected.width or 1) >= width:
            return width
        # Where the model does not say how wide a row is, only the whole file shows a column to be empty.
        for cells in itertools.chain(rows, () if expected.width else (cells for _, cells in self.records())):
            if needed >= width:
                return width
            needed = max(needed, filled_width(cells))
        return min(needed, width)

    def records(self) -> Iterator[Line]:
        """Yields the lines below the header. The caller must pass each one's cells to `check`."""
        return itertools.islice(self._whole or self._parse(), self._start, None)

    def check(self, cells: list[str]) -> None:
        if not cells:
            raise BadInput("it is empty; remove it, or write NA in its cells")
        if len(cells) != self.width and (len(cells) < self.width or filled_width(cells) > self.width):
            raise BadInput(f"it has {len(cells)} cells, and the table has {self.width} columns")

    def has_decimal_commas(self, places: Iterable[int]) -> bool:
        """Whether any cell in these columns has a decimal comma. A number such as 1.234 is then ambiguous."""
        places = list(places)
        return bool(places) and any(
            "," in cells[place] and has_decimal_comma(cells[place].strip(), self._dialect.delimiter)
            for _, cells in self.records()
            if "," in "".join(cells)
            for place in places
            if place < len(cells)
        )


class CsvText(CsvTable):
    """A table that is all in memory, as a request's body is."""

    def __init__(
        self,
        text: str,
        expected: Expected,
        has_header: bool | None = None,
        if_unclear: bool | None = None,
        delimiter: str = "",
    ) -> None:
        self._text, self._is_small = text, len(text) <= _SMALL_CHARACTERS
        open_lines = functools.partial(_lines_of, text)
        dialect = find_dialect(open_lines(), expected, delimiter)
        if not self._is_small:
            first = _FIRST_LINE.match(text).span()  # type: ignore[union-attr]
            check_csv(text, dialect.delimiter, expected.width or text.count(dialect.delimiter, *first) + 1)
        super().__init__(open_lines, expected, dialect, has_header, if_unclear)
        if not self._first_record:
            raise BadInput(f"the CSV has a header and no row: {', '.join(self.names)[:80]}")

    def has_decimal_commas(self, places: Iterable[int]) -> bool:
        may_have = ('"' if self._dialect.delimiter == "," else ",") in self._text
        return may_have and super().has_decimal_commas(places)

    def numbers(self) -> Array | None:
        """The records of a large table of plain numbers, in bulk. Any other table gives None."""
        if self._is_small:
            return None
        text, delimiter, start = self._text, self._dialect.delimiter, 0
        for found in itertools.islice(LINE_END.finditer(text), self._first_record - 1):
            start = found.end()
        # Empty rows are looked for only in the tail, since stripping all of a large text would copy it.
        tail = text[-_TAIL_CHARACTERS:]
        end = LINE_END.search(text, len(text) - len(tail) + len(tail.rstrip(f" \t\r\n{delimiter}")))
        return number_table(text, start, end.end() if end else len(text), delimiter, self.width)


def at_line(number: int, error: BadInput) -> BadInput:
    return BadInput(f"CSV line {number}: {error}")


def _lines_of(text: str) -> Iterator[str]:
    """Yields the text's lines, converting a piece at a time since StringIO takes four bytes a character."""
    if len(text) <= _SMALL_CHARACTERS:
        return io.StringIO(text, newline="")
    return itertools.chain.from_iterable(io.StringIO(piece, newline="") for piece in pieces_of(text))
