"""Rows from a CSV body. No line is skipped on a guess, since answers are paired with rows by their order."""

import contextlib
import csv
import functools
import io
import itertools
import re
from collections.abc import Sequence

from haizen.codecs.bounds import check_csv
from haizen.codecs.cells import has_decimal_comma, is_words, read_cell
from haizen.codecs.row_values import Columns, name_like, places_by_name, places_by_position, row_of
from haizen.codecs.text import preview
from haizen.core.columns import Column, Row
from haizen.core.errors import BadInput, TooLarge, one_line
from haizen.core.settings import MAX_ROWS

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_EXCELS_HINT = re.compile(r'"?sep=([^"\r\n])"?[\r\n]+')
_LIKELY_HEADERS = frozenset(
    ("0", "body", "comment", "content", "description", "document", "input", "message", "review", "sentence",
     "texts", "title", "tweet")
)  # fmt: skip
_MAX_OTHER_COLUMNS = 10_000  # Each is compared with every name of the model's.
_WHOLE_VALUE = (Column("", "value"),)

_Line = tuple[int, list[str]]  # Its number, and its cells.


def read_rows(text: str, columns: Columns, ignores_others: bool = False) -> list[Row]:
    """With `ignores_others`, a header may name columns that the model does not have."""
    columns = columns or _WHOLE_VALUE
    hint = _EXCELS_HINT.match(text)
    delimiter = hint[1] if hint else _delimiter_of(text, columns)
    is_padded = skips_spaces(_first_line(text[hint.end() :] if hint else text), delimiter, columns)
    check_csv(text, delimiter, len(columns))
    lines = _lines(text, delimiter, bool(hint), is_padded)
    if delimiter == _NO_DELIMITER:
        _check_it_is_a_list(text, [cells[0] for _, cells in lines[:2] if cells], columns[0])
    first, width = lines[0][1], _width(lines, columns)
    if width > len(columns) + _MAX_OTHER_COLUMNS:
        raise BadInput(f"CSV line {lines[0][0]} has {width:,} cells, and the model takes {len(columns):,}")
    if is_a_header(first[:width], columns):
        places = _places_under(first[:width], columns, ignores_others)
        if not (lines := lines[1:]):
            raise BadInput(f"the CSV body has a header and no row: {', '.join(first)[:80]}")
    else:
        try:
            places = places_by_position(width, columns)
            if len(lines) > 1 and width > 2 and first == list(map(str, range(width))):
                raise BadInput("it may be pandas' numbers for the columns; remove it, or begin it with 0.0")
        except BadInput as error:
            raise BadInput(f"CSV line {lines[0][0]}: {error}") from None
    numeric = [p for p, each in zip(places, columns, strict=True) if p is not None and each.kind != "text"]
    has_decimal_commas = any(
        "," in cells[place] and has_decimal_comma(cells[place].strip(), delimiter)
        for _, cells in lines
        for place in numeric
        if place < len(cells)
    )
    read = functools.partial(read_cell, has_decimal_commas=has_decimal_commas)
    rows = []
    for number, cells in lines:
        try:
            if not cells or (width > 1 and _is_blank(cells)):
                raise BadInput("it is empty")
            if len(cells) < width or any(map(str.strip, cells[width:])):
                raise BadInput(f"it has {len(cells)} cells, and the first has {width}")
            rows.append(row_of(cells, places, columns, read))
        except BadInput as error:
            raise BadInput(f"CSV line {number}: {error}") from None
    return rows


def _first_line(text: str) -> str:
    return re.split("[\r\n]", text.lstrip("\r\n")[:100_000], maxsplit=1)[0]


def skips_spaces(first_line: str, delimiter: str, columns: Columns) -> bool:
    """Whether the spaces that open a cell are padding, and not part of its value."""
    if any(isinstance(each, str) and each[:1] == " " for column in columns for each in column.categories):
        return False
    is_padded = 0 < first_line.count(delimiter) == first_line.count(f"{delimiter} ")
    return is_padded or not any(
        c.is_used and c.kind in ("text", "value") and not c.categories for c in columns
    )


def _check_it_is_a_list(text: str, first: list[str], column: Column) -> None:
    """Of texts, with no header. A table's lines, or a header, would be scored as texts too."""
    if len(first) < 2 or first[0] in column.codes:
        return
    wanted = f"one column under the header {column.name!r}" if column.name else "one column with no header"
    if first[0].strip().casefold() in _LIKELY_HEADERS:
        raise BadInput(f"CSV line 1: {preview(first[0])} may be a header or a text; send {wanted}")
    for delimiter in _DELIMITERS:
        check_csv(text, delimiter)
        with contextlib.suppress(csv.Error):
            reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
            widths = [len(cells) for cells in itertools.islice(filter(None, reader), 200)]
            if widths[0] > 1 and 2 * widths.count(widths[0]) > len(widths):
                raise BadInput(
                    f"the CSV body has {widths[0]} columns, and the model takes one text; send {wanted}, "
                    f"and quote each text that holds {delimiter!r}"
                )


def _delimiter_of(text: str, columns: Columns) -> str:
    """The one that gives the first line as many cells as the model has columns, or else any that it has."""
    first = _first_line(text)
    is_of_one_text = len(columns) == 1 and columns[0].kind == "text"
    if is_of_one_text and not is_a_header(re.split(f'["{_DELIMITERS}]', first), columns):
        return _NO_DELIMITER  # A list of texts need not quote its commas.
    widths = {each: len(next(csv.reader([first], delimiter=each), ())) for each in _DELIMITERS}

    def fit(delimiter: str) -> tuple[bool, bool, bool]:
        """Beside another mark, a comma is likelier to be a decimal one."""
        return widths[delimiter] == len(columns) > 1, widths[delimiter] > 1, delimiter != ","

    return best if widths[best := max(_DELIMITERS, key=fit)] > 1 else ","


def _lines(text: str, delimiter: str, skipped: int, is_padded: bool) -> list[_Line]:
    """Without the blank ones at either end."""
    reader = csv.reader(
        io.StringIO(text, newline=""), delimiter=delimiter, strict=True, skipinitialspace=is_padded
    )
    lines: list[_Line] = []
    number = 1
    try:
        for cells in reader:
            if number > skipped and (lines or not _is_blank(cells)):
                lines.append((number, cells))
            if len(lines) > MAX_ROWS + 1:
                raise TooLarge(f"the CSV body has more than {MAX_ROWS:,} rows, which is the limit")
            number = reader.line_num + 1
    except csv.Error as error:
        raise BadInput(f"line {number} is not valid CSV ({one_line(error)}); is a quote left open?") from None
    while lines and _is_blank(lines[-1][1]):
        lines.pop()
    if not lines:
        raise BadInput("the CSV body has no row")
    return lines


def _is_blank(cells: list[str]) -> bool:
    return len(cells) < 2 and not "".join(cells).strip()


def _width(lines: Sequence[_Line], columns: Columns) -> int:
    """Some tools end each line with a delimiter."""
    if (width := len(lines[0][1])) <= len(columns):
        return width
    ends = (next((n for n in range(len(cells), 0, -1) if cells[n - 1].strip()), 0) for _, cells in lines)
    return max(len(columns), min(width, max(ends)))


def is_a_header(cells: list[str], columns: Columns) -> bool:
    names = [column.name for column in columns if column.name]
    if any(name_like(cell.strip(), names) for cell in cells if is_words(cell)):
        return True
    if names and {cell.strip() for cell in cells} == set(names):
        return True
    takes_numbers = any(column.kind not in ("text", "value") and column.is_used for column in columns)
    is_under_an_index = len(cells) > len(columns) and not cells[0].strip()  # As pandas writes one.
    return takes_numbers and all(map(is_words, cells[is_under_an_index:])) and may_be_names(cells)


def may_be_names(cells: list[str]) -> bool:
    """And not marks for missing values, such as `?,?,?`."""
    filled = [cell.strip() for cell in cells if cell.strip()]
    return any(map(str.isalnum, "".join(filled))) and (len(filled) < 2 or len(set(filled)) > 1)


def _places_under(header: list[str], columns: Columns, ignores_others: bool) -> Sequence[int | None]:
    known = [column.name for column in columns]
    kept = [place for place, name in enumerate(header) if name.strip()]
    if not known[0]:
        found = places_by_position(len(kept), columns)
    else:
        kept = [place for place in kept if not ignores_others or name_like(header[place].strip(), known)]
        found = places_by_name([header[place].strip() for place in kept], columns)
    return [None if place is None else kept[place] for place in found]
