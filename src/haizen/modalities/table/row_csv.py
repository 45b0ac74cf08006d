"""Rows from a CSV body. No line is skipped on a guess, since answers are paired with rows by their order."""

import contextlib
import csv
import io
import itertools
import re
from collections.abc import Iterable, Sequence

from haizen.core.columns import Column, Row
from haizen.core.errors import BadInput
from haizen.core.settings import MAX_ROWS
from haizen.modalities.table.cells import is_words
from haizen.modalities.table.csv_lines import Line, Lines, first_filled_line, is_empty, without_empty_end
from haizen.modalities.table.number_rows import (
    LINE_END,
    number_rows,
    number_table,
    take_only_numbers,
)
from haizen.modalities.table.row_lines import RowReader, check_row_count, has_decimal_commas_in
from haizen.modalities.table.row_values import Columns, Places, name_like, places_by_name, places_by_position
from haizen.serialization.bounds import check_csv
from haizen.serialization.text import preview

_DELIMITERS = ",;\t|"
_OTHER_DELIMITER = re.compile(f"[{_DELIMITERS[1:]}]")
_NO_DELIMITER = "\x1f"
_EXCELS_HINT = re.compile(r'"?sep=([^"\r\n])"?[\r\n]+')
_MAX_OTHER_COLUMNS = 10_000  # Each is compared with every name of the model's.
_WHOLE_VALUE = (Column("", "value"),)
_SMALL_CHARACTERS = 2000  # Up to here, reading in bulk costs more than it saves.
_SAMPLED_LINES = 20
_SAY_WHICH = "say header=absent or header=present in the query or the content type"


def read_rows(
    text: str, columns: Columns, ignores_others: bool = False, has_header: bool | None = None
) -> Sequence[Row]:
    """With `ignores_others`, a header may name columns that the model does not have.

    Without `has_header`, the first line must show by itself whether it is a header.
    """
    columns = columns or _WHOLE_VALUE
    hint = _EXCELS_HINT.match(text)
    top = hint.end() if hint else 0
    delimiter = hint[1] if hint else _delimiter_of(text, columns)
    check_csv(text, delimiter, len(columns))
    text = without_empty_end(text, delimiter)
    start, is_small = first_filled_line(text, min(top, len(text)), delimiter), len(text) <= _SMALL_CHARACTERS
    if not is_small and '"' not in text:
        check_row_count(text.count("\n", start) - 1)
    is_padded = skips_spaces(_first_line(text[start : start + 100_000]), delimiter, columns)
    parsed = Lines(text, start, delimiter, is_padded)
    lines = list(parsed) if is_small else parsed
    if not (sample := list(itertools.islice(lines, _SAMPLED_LINES))):
        raise BadInput("the CSV body has no row")
    if delimiter == _NO_DELIMITER and len(sample) > 1 and sample[0][1][0] not in columns[0].codes:
        _check_it_is_a_list(text, columns[0])
    (number, first), width = sample[0], _width(len(sample[0][1]), lines, columns)
    if width > len(columns) + _MAX_OTHER_COLUMNS:
        raise BadInput(f"CSV line {number} has {width:,} cells, and the model takes {len(columns):,}")
    if is_named := is_a_header(first[:width], columns) if has_header is None else has_header:
        is_its_only_one = has_header and width == len(columns) == 1  # So its name decides nothing.
        places = [0] if is_its_only_one else _places_under(first[:width], columns, ignores_others)
        if len(sample) == 1:
            raise BadInput(f"the CSV body has a header and no row: {', '.join(first)[:80]}")
    elif delimiter in text[top:start]:
        raise BadInput(f"above CSV line {number} is a row with no value; remove it, or write NA in its cells")
    else:
        try:
            places = places_by_position(width, columns)
            if has_header is None and not ignores_others and len(sample) > 1:
                _check_it_is_a_record([cells[:width] for _, cells in sample], places, columns)
        except BadInput as error:
            raise BadInput(f"CSV line {number}: {error}") from None
    if not is_small and take_only_numbers(columns) and (not is_named or sample[1][0] == number + 1):
        below = LINE_END.search(text, start).end() if is_named else start  # type: ignore[union-attr]
        table = number_table(text, below, delimiter, width)
        if table is not None and (rows := number_rows(table, places, columns)):
            check_row_count(len(rows))
            return rows
    has_decimal_commas = ('"' if delimiter == "," else ",") in text and has_decimal_commas_in(
        itertools.islice(lines, is_named, None), places, columns, delimiter
    )
    return RowReader(places, columns, width, has_decimal_commas).rows(itertools.islice(lines, is_named, None))


def _first_line(text: str) -> str:
    return re.split("[\r\n]", text[:200_000].lstrip("\r\n")[:100_000], maxsplit=1)[0]


def skips_spaces(first_line: str, delimiter: str, columns: Columns) -> bool:
    """Whether the spaces that open a cell are padding, and not part of its value."""
    if any(isinstance(each, str) and each[:1] == " " for column in columns for each in column.categories):
        return False
    is_padded = 0 < first_line.count(delimiter) == first_line.count(f"{delimiter} ")
    return is_padded or not any(
        c.is_used and c.kind in ("text", "value") and not c.categories for c in columns
    )


def _check_it_is_a_record(sample: list[list[str]], places: Places, columns: Columns) -> None:
    """For a first line that has none of the model's names. As a row, a header would shift every answer."""
    first, *others = sample
    if first == list(map(str, range(len(first)))) and (
        len(first) > 2 or all("." in cell for cells in others for cell in cells)
    ):
        raise BadInput(f"it may be pandas' numbers for the columns; remove it, or {_SAY_WHICH}")
    used = [
        (first[p], each) for p, each in zip(places, columns, strict=True) if p is not None and each.is_used
    ]
    # Any other column either shows that its cell is a value, or refuses it.
    if used and all(
        (each.kind == "text" or (each.kind == "value" and is_words(cell)))
        and each.takes_unseen
        and cell not in each.codes
        and cell.strip() not in each.codes
        for cell, each in used
    ):
        names = ",".join(each.name for _, each in used)[:80]
        advice = f"begin with the header {names!r}, or " if columns[0].name else ""
        raise BadInput(f"{preview(used[0][0])} may be a header or a text; {advice}{_SAY_WHICH}")


def _check_it_is_a_list(text: str, column: Column) -> None:
    """Of texts. A table's lines would be scored as texts too."""
    wanted = f"one column under the header {column.name!r}" if column.name else "one column with no header"
    sample = text[:1_000_000]
    for delimiter in _DELIMITERS:
        with contextlib.suppress(csv.Error):
            reader = csv.reader(io.StringIO(sample, newline=""), delimiter=delimiter)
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
    if not _OTHER_DELIMITER.search(first):
        return ","
    widths = {each: len(next(csv.reader([first], delimiter=each), ())) for each in _DELIMITERS}

    def fit(delimiter: str) -> tuple[bool, bool, bool]:
        """Beside another mark, a comma is likelier to be a decimal one."""
        return widths[delimiter] == len(columns) > 1, widths[delimiter] > 1, delimiter != ","

    return best if widths[best := max(_DELIMITERS, key=fit)] > 1 else ","


def _width(first: int, lines: Iterable[Line], columns: Columns) -> int:
    """`first` counts the first line's cells. Some tools end each line with a delimiter."""
    width = min(first, len(columns))
    for _, cells in itertools.islice(lines, MAX_ROWS + 1) if width < first else ():
        if not is_empty(cells[width:]):
            width = max(place for place, cell in enumerate(cells, 1) if cell.strip())
            if width >= first:
                return first
    return width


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


def _places_under(header: list[str], columns: Columns, ignores_others: bool) -> Places:
    known = [column.name for column in columns]
    kept = [place for place, name in enumerate(header) if name.strip()]
    if not known[0]:
        found = places_by_position(len(kept), columns)
    else:
        kept = [place for place in kept if not ignores_others or name_like(header[place].strip(), known)]
        found = places_by_name([header[place].strip() for place in kept], columns)
    return [None if place is None else kept[place] for place in found]
