"""Finds a CSV file's delimiter, titles and header from its first lines and from what the model takes."""

import contextlib
import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from haizen.core.columns import Column, ColumnKind
from haizen.core.modality import modality_named
from haizen.core.predictor import Signature
from haizen.modalities.table.cells import is_number, is_words
from haizen.modalities.table.row_values import Columns, name_like

NAMES_OF_TEXT = ("text", "sentence", "review", "comment", "input")
NO_DELIMITER = "\x1f"  # A file of one column need not quote its commas.

# A tie goes to the earlier delimiter, since a comma in a file with semicolons is a decimal comma.
_DELIMITERS = "\t;,|"
_EXCELS_HINT = re.compile(r'"?sep=([^"\r\n])"?[\r\n]+')
_MAX_TITLES = 4
_HEAD_LINES, _HEAD_CHARACTERS, _LINE_CHARACTERS = 20, 20_000, 100_000
_MAX_BLANK_LINES = 1000
_BLANKS = f"{_DELIMITERS} \r\n"
_LIKE_A_NUMBER = re.compile(r"\W*\d")  # A cell such as $5 or 12kg is a faulty value, not a column's name.
_ONLY_DIGITS_AND_SIGNS = re.compile(r"[0-9. +-]*")

Rows = Sequence[list[str]]


class Expected(NamedTuple):
    """What a model takes, as far as that helps to read a table."""

    columns: Columns  # If the model does not list its columns, one stands for them all.
    names: Sequence[str] = ()  # A row that holds these names is the header.
    width: int | None = None  # None if any number of cells might do.

    @classmethod
    def of_columns(cls, columns: Columns) -> "Expected":
        names = [each.name for each in columns if each.name]
        return cls(columns or [Column("", "value")], names, len(columns) or 1)

    @classmethod
    def of(cls, signature: Signature) -> "Expected":
        if signature.takes == "rows":
            return cls.of_columns(signature.columns)
        if modality_named(signature.takes).is_text:
            return cls.of_columns([Column("text", "text")])
        names = [each.name for each in signature.inputs] + [each.name for each in signature.parameters]
        names += signature.schema.fields
        if signature.takes != "tensors":
            return cls([Column("", "value")], names)
        kinds: list[ColumnKind] = [
            "text" if each.dtype == "object" else "number" for each in signature.inputs
        ]
        shape = signature.inputs[0].shape if len(kinds) == 1 and not signature.has_loose_shapes else None
        width = (*shape, 1)[1] if shape and len(shape) <= 2 else None
        return cls([Column("", kind) for kind in kinds], names, width)

    @property
    def is_one_text(self) -> bool:
        return len(self.columns) == 1 and self.columns[0].kind == "text" and self.width == 1

    @property
    def kinds(self) -> set[ColumnKind]:
        return {each.kind for each in self.columns if each.is_used}

    def names_in(self, cells: list[str]) -> int:
        """How many of the cells are the model's names, but for case and spaces."""
        if not self.names or _ONLY_DIGITS_AND_SIGNS.fullmatch("".join(cells)):
            return 0
        exact = set(self.names)
        words = (cell.strip() for cell in cells if is_words(cell))
        return sum(word in exact or bool(name_like(word, self.names)) for word in words)


class Dialect(NamedTuple):
    delimiter: str
    skips_spaces: bool  # Whether the spaces that open a cell are padding, and not part of its value.
    top: int  # The number of lines before the first row: 1 after Excel's "sep=" line, and otherwise 0.
    sampled: int  # How many rows to judge the file by. It is fewer for a wide one.


def find_dialect(lines: Iterable[str], expected: Expected, delimiter: str = "") -> Dialect:
    head, size, top = [], 0, 0
    for number, line in enumerate(itertools.islice(lines, _MAX_BLANK_LINES + _HEAD_LINES)):
        if not number and (hint := _EXCELS_HINT.fullmatch(line)):
            delimiter, top = delimiter or hint[1], 1
        elif line.strip(_BLANKS):
            head.append(line[:_LINE_CHARACTERS])
            size += len(line)
            if len(head) == _HEAD_LINES or (size > _HEAD_CHARACTERS and len(head) > 2 * _MAX_TITLES):
                break
    delimiter = delimiter or _delimiter_of(head, expected)
    return Dialect(delimiter, _skips_spaces(head[0] if head else "", delimiter, expected), top, len(head))


def _delimiter_of(lines: list[str], expected: Expected) -> str:
    """Returns the delimiter that splits the most lines into the same number of cells."""
    if (expected.width or 1) == 1:
        names = {*expected.names, *NAMES_OF_TEXT * (expected.kinds == {"text"})}
        if any(name_like(line.strip().strip('"'), names) for line in lines[: _MAX_TITLES + 1]):
            return NO_DELIMITER
    text = "".join(lines)
    present = [each for each in _DELIMITERS if each in text]
    if present in ([], [","]) and not expected.is_one_text:
        return ","

    def fit(delimiter: str) -> tuple[int, bool]:
        rows: list[list[str]] = []
        with contextlib.suppress(csv.Error):  # The real reader reports the error later, with its line.
            rows.extend(csv.reader(lines, delimiter=delimiter))
        width = usual_width([row for row in rows if len(row) > 1], expected)
        count = sum(len(row) == width > 1 for row in rows)
        # A delimiter that only some lines have is part of their text. So is one in a single line of text.
        is_in_most = 2 * count > len(rows) > expected.is_one_text
        is_a_table = is_in_most or (expected.width or 1) > 1 or any(map(expected.names_in, rows[:1]))
        return count * is_a_table, width == expected.width

    fits = {each: found for each in present if (found := fit(each))[0]}
    return max(fits, key=fits.__getitem__, default=NO_DELIMITER if expected.is_one_text else ",")


def _skips_spaces(first_line: str, delimiter: str, expected: Expected) -> bool:
    if any(isinstance(each, str) and each[:1] == " " for c in expected.columns for each in c.categories):
        return False
    is_padded = 0 < first_line.count(delimiter) == first_line.count(f"{delimiter} ")
    has_free_text = any(
        c.is_used and c.kind in ("text", "value") and not c.categories for c in expected.columns
    )
    return is_padded or not has_free_text


def filled_width(cells: list[str]) -> int:
    """Returns a row's number of cells, not counting the empty ones at its end."""
    width = len(cells)
    while width and not cells[width - 1].strip():
        width -= 1
    return width


def usual_width(rows: Rows, expected: Expected) -> int:
    if len(rows) == 1:
        return len(rows[0])
    counts = Counter(map(len, rows))
    return max(counts, key=lambda width: (counts[width], width == expected.width, width), default=1)


def count_titles(rows: Rows, expected: Expected, has_header: bool | None) -> int:
    """Counts the title lines above the header.

    Without a header below it, such a line might be a faulty record, so it is not skipped.
    """
    if has_header is False or len(rows) < 3 or not (_may_be_names(rows[1]) and _may_be_names(rows[0])):
        return 0
    wordy = list(itertools.takewhile(_may_be_names, rows[:-1][: _MAX_TITLES + 1]))
    known = [expected.names_in(row) for row in wordy]
    # Among free texts, one of the model's names may be just another text.
    is_one_enough = len(expected.names) == 1 and (has_header or not expected.kinds <= {"text", "value"})
    if max(known) >= (1 if is_one_enough else 2):
        return known.index(max(known))
    if expected.kinds == {"number"} and not known[0] and not _LIKE_A_NUMBER.match(wordy[0][0]):
        count = len(wordy) - 1
    else:  # A title is then a lone cell above a wider table.
        lone = itertools.takewhile(lambda row: len(rows[-1]) > 1 and not "".join(row[1:]).strip(), wordy[:-1])
        count = len(list(lone))
    return count if count and (has_header or is_a_header(rows[count:], expected)) else 0


def is_a_header(rows: Rows, expected: Expected) -> bool | None:
    """Whether the first row is a header. Returns None if it could be either a header or a record."""
    first, rest = list(map(str.strip, rows[0])), rows[1:]
    del first[max(filled_width(first), expected.width or 1) :]
    if set(first) == set(expected.names) or expected.names_in(first):
        return True
    # pandas writes its index under an empty name.
    names = first[1:] if not first[0] and len(first) > (expected.width or 1) else first
    if not _may_be_names(names):
        return None if _counts_the_columns(names, rest) else False
    if not expected.kinds <= {"text", "value"}:
        return all(map(is_words, names)) and not all(map(_LIKE_A_NUMBER.match, names))
    if any(cell in each.codes for each in expected.columns if each.categories for cell in (*first, *rows[0])):
        return False
    if any(each.is_used and not each.takes_unseen for each in expected.columns):
        return False  # If this is a header after all, that column refuses the name as an unknown category.
    below = list(zip(*(row for row in rest if row != rows[0]), strict=False))
    is_wider = len(first) > expected.width if expected.width else "value" in expected.kinds
    if is_wider and any(all(is_number(cell.strip()) for cell in column) for column in below):
        return True
    if len(first) > 1 and any(name and name in column for name, column in zip(first, below, strict=False)):
        return False  # A header's name would not recur as a value in its column.
    return None


def _may_be_names(cells: list[str]) -> bool:
    """Whether cells could be names: none is a number, and they are not just placeholders such as `?,?,?`."""
    if any(is_number(cell.strip()) for cell in cells):
        return False
    filled = [cell.strip() for cell in cells if cell.strip()]
    has_a_word = any(is_words(cell) and any(map(str.isalnum, cell)) for cell in filled)
    return has_a_word and (len(filled) < 2 or len(set(filled)) > 1)


def _counts_the_columns(names: list[str], rest: Rows) -> bool:
    """Whether the names are 0, 1, 2 and so on, as pandas writes for unnamed columns.

    Just two such cells above whole numbers may be an ordinary record.
    """
    if not rest or any(name != str(number) for number, name in enumerate(names)):
        return False
    columns = zip(*rest, strict=False)
    return len(names) > 2 or any(all("." in cell or not cell for cell in column) for column in columns)
