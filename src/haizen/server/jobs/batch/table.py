"""A CSV file as people save it: its delimiter, titles and header, and the columns that a model gets."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

from haizen.core.errors import BadInput, SetupError, one_line
from haizen.core.strict import hint
from haizen.modalities.table.cells import has_decimal_comma, is_number, is_words
from haizen.modalities.table.row_csv import is_a_header, may_be_names, skips_spaces
from haizen.modalities.table.row_values import name_like
from haizen.serialization.text import preview
from haizen.server.jobs.batch.instances import Instances, names_taken_by
from haizen.server.jobs.batch.messages import Start

_DELIMITERS = "\t;,|"
_NO_DELIMITER = "\x1f"  # A list of texts need not quote its commas.
_SAMPLED = 200
_MAX_TITLES = 4
_NAMES_OF_TEXT = ("text", "sentence", "review", "comment", "input")
# A survey's header is a question, so a question mark makes no sentence.
_SENTENCE = re.compile(r"\A(\S*+\s.*[.!]|[^,;]*+[,;] .*[^?:)]|\S{100}.*)\Z", re.DOTALL)


def _counts_the_columns(first: list[str], rest: list[list[str]]) -> bool:
    """As pandas names columns that have no names: 0, 1, 2. Among whole numbers, two such may be chance."""
    names = first[1:] if len(first) > 1 and not first[0] else first
    has_fractions = any(
        is_number(c.strip()) and not c.strip().lstrip("+-").isdigit() for row in rest for c in row
    )
    return names == [str(number) for number in range(len(names))] and (len(names) > 2 or has_fractions)


class Table:
    """The whole file is read once first, so that what would spoil many rows is told before any is run."""

    def __init__(
        self,
        opener: Callable[[], IO[str]],
        name: str,
        start: Start,
        note: Callable[[str], None],
        columns: Sequence[str],
    ) -> None:
        self._expects_a_header = bool(start.order.layout)  # The platforms' own jobs ask for one.
        csv.field_size_limit(start.body_limit)
        self._opener, self._name, self._signature = opener, name, start.signature
        options, signature = start.order.options, start.signature
        self._wanted = names_taken_by(signature)
        self._takes_numbers = signature.takes == "tensors" and all(
            s.dtype != "object" for s in signature.inputs
        )
        self._takes_numbers |= {each.kind for each in signature.columns if each.is_used} == {"number"}
        self._skipped, self._delimiter = self._dialect(options.delimiter)
        sample = list(itertools.islice(self._all_rows(), _SAMPLED))
        if not sample:
            raise SetupError(f"{name} has no row")
        self._width = self._usual_width(sample)
        self._lead = self._count_titles(sample, note)
        sample = sample[self._lead :]
        # Some tools end each row with a delimiter.
        while self._width > 1 and not any(
            "".join(row[self._width - 1 :]).strip()
            for row in itertools.islice(self._all_rows(), self._lead, None)
        ):
            self._width -= 1
        has_header = self._has_header(sample, columns) if options.header is None else options.header
        self._names = list(map(self._column_name, sample[0][: self._width])) if has_header else []
        if self._names and options.header is None:
            note(f"{name}: the first row names the columns; --no-header makes it a record")
        self._lead += bool(self._names)
        self._chosen = self._choose(columns)
        names = [self._names[i] for i in self._chosen if i < len(self._names)]
        self._instances = Instances(name, signature, names, len(self._chosen), bool(options.columns))
        self.columns = names or columns
        if len(self._names) > 1:
            note(f"{name}: the model gets, in this order: {', '.join(self.columns)[:300]}")
        self.count = 0
        for row in itertools.islice(self._all_rows(), self._lead, None):
            self.count += 1
            cells = (row[i].strip() for i in self._chosen if i < len(row))
            self._instances.has_decimal_commas |= any(has_decimal_comma(c, self._delimiter) for c in cells)

    def _column_name(self, cell: str) -> str:
        """As the model spells it, if it is one of the model's but for case and spaces."""
        name = cell.strip()
        return name if name in self._wanted else name_like(name, self._wanted) or name

    def _is_a_known_name(self, cell: str) -> bool:
        is_of_text = self._signature.takes == "text" and cell.strip().lower() in _NAMES_OF_TEXT
        return is_of_text or self._column_name(cell) in self._wanted

    def _dialect(self, given: str) -> tuple[int, str]:
        """How many lines to skip, and the delimiter."""
        with self._opener() as file:
            lines = list(itertools.islice(file, _SAMPLED))
        if lines and (named := re.fullmatch(r'"?sep=(.)"?\s*', lines[0])):  # Excel's own hint.
            return 1, given or named[1]
        if given or any(self._is_a_known_name(line.strip().strip('"')) for line in lines[:_MAX_TITLES]):
            return 0, given or _NO_DELIMITER

        def fit(delimiter: str) -> int:
            rows = [row for row in csv.reader(lines, delimiter=delimiter) if any(map(str.strip, row))]
            width = self._usual_width(rows)
            count = sum(len(row) == width for row in rows)
            # A mark that only some rows have is part of their text.
            return count if width > 1 and 2 * count > len(rows) else 0

        best = max(_DELIMITERS, key=fit)
        return 0, best if fit(best) else _NO_DELIMITER if self._signature.takes == "text" else ","

    @staticmethod
    def _usual_width(rows: Sequence[list[str]]) -> int:
        counts = Counter(map(len, rows))
        return max(counts, key=lambda width: (counts[width], width), default=1)

    def _all_rows(self) -> Iterator[list[str]]:
        with self._opener() as file:
            lines: Iterator[str] = itertools.islice(file, self._skipped, None)
            first = next(lines, "")
            is_padded = skips_spaces(first, self._delimiter, self._signature.columns)
            lines, line = itertools.chain([first], lines), 1
            reader = csv.reader(lines, delimiter=self._delimiter, strict=True, skipinitialspace=is_padded)
            try:
                for row in reader:
                    "".join(row).encode()
                    if any(map(str.strip, row)):
                        yield row
                    line = reader.line_num + self._skipped + 1
            except csv.Error as error:
                raise SetupError(
                    f"{self._name} line {line} is not valid CSV ({one_line(error)}); is a quote left open?"
                ) from None
            except UnicodeEncodeError:
                raise SetupError(f"{self._name} line {line} is not UTF-8; save it as CSV UTF-8") from None

    def _count_titles(self, sample: list[list[str]], note: Callable[[str], None]) -> int:
        """A title is a lone cell of words above a wider table, or whatever is above the model's own names."""

        def is_a_title(row: list[str]) -> bool:
            return self._width > 1 and not any(map(str.strip, row[1:])) and not is_number(row[0].strip())

        count = sum(1 for _ in itertools.takewhile(is_a_title, sample))
        top = sample[: count + _MAX_TITLES]
        wordy = list(itertools.takewhile(self._is_wordy, top))
        if self._takes_numbers and len(wordy) < len(top):  # Only the last of them can name the columns.
            count = max(count, len(wordy) - 1)
        known = [sum(map(self._is_a_known_name, row)) >= max(len(self._wanted), 1) for row in wordy]
        count = known.index(True) if any(known) else count
        if count == len(sample):
            return 0
        for row in sample[:count]:
            note(f"{self._name}: {preview(row[0])} is taken for a title, and left out")
        return count

    def _is_wordy(self, row: list[str]) -> bool:
        """To a model of rows, NA and TRUE are values."""
        has_words = self._signature.takes != "rows" or (any(map(is_words, row)) and may_be_names(row))
        return has_words and not any(is_number(cell.strip()) for cell in row)

    def _has_header(self, sample: list[list[str]], columns: Sequence[str]) -> bool:
        first = list(map(self._column_name, sample[0]))
        known = {*columns, *self._wanted}
        if not all(map(str.isdigit, columns)) or any(c in known and not c.isdigit() for c in first):
            return True
        if any(cell.lower() in _NAMES_OF_TEXT for cell in first):
            return True
        first, rest = first[: self._width], sample[1:]
        if not self._is_wordy(first):
            is_unclear = _counts_the_columns(first, rest)
        elif self._signature.takes == "rows" and is_a_header(first, self._signature.columns):
            return True
        elif self._signature.takes == "rows":
            is_unclear = not self._reads_like_a_record(first, rest)
        elif self._takes_numbers or any(is_number(cell.strip()) for row in rest for cell in row):
            return True
        else:
            is_unclear = not self._reads_like_a_record(first, rest)
        if is_unclear and not self._expects_a_header:
            raise SetupError(
                f"{self._name} begins with {preview(', '.join(first))}, which may be a record or the "
                "names of the columns; say which with --header or --no-header"
            )
        return is_unclear

    def _reads_like_a_record(self, first: list[str], rest: list[list[str]]) -> bool:
        """A name is no sentence, is none of the model's categories, and does not come again in its column."""
        categories = {each for column in self._signature.columns for each in column.categories}
        return any(
            _SENTENCE.search(cell)
            or cell in categories
            or (cell and any(row[place].strip() == cell for row in rest if len(row) > place and row != first))
            for place, cell in enumerate(first)
        )

    def _choose(self, columns: Sequence[str]) -> list[int]:
        signature, names = self._signature, self._names
        if twice := [name for name, count in Counter(filter(None, names)).items() if count > 1]:
            raise SetupError(f"{self._name} has two columns named {twice[0]!r}")
        if columns:
            return list(map(self._position, columns))
        by_name = [names.index(name) for name in self._wanted if name in names]
        if by_name and (signature.takes == "arguments" or len(by_name) == len(self._wanted)):
            return by_name
        every = [i for i in range(self._width) if not names or names[i : i + 1] != [""]]
        if signature.takes != "text" or len(every) == 1:
            return every
        if len(text := [i for i, name in enumerate(names) if name.lower() in _NAMES_OF_TEXT]) == 1:
            return text
        listed = ", ".join(names) or f"1 to {self._width}"
        raise SetupError(
            f"the model takes one text, so choose a column of {self._name} with --columns: {listed}"
        )

    def _position(self, column: str) -> int:
        if self._column_name(column) in self._names:
            return self._names.index(self._column_name(column))
        if column.isascii() and column.isdigit() and 0 < int(column) <= self._width:
            return int(column) - 1
        raise SetupError(
            f"{self._name} has no column {column[:60]!r}; {hint(column, self._names, 'columns')}"
        )

    def rows(self) -> Iterator[tuple[Any, Any]]:
        """Each row as the output shows it, and its instance or the error in its place."""
        for row in itertools.islice(self._all_rows(), self._lead, None):
            if len(row) < self._width or any(map(str.strip, row[self._width :])):
                yield row, BadInput(f"the row has {len(row)} columns, and most have {self._width}")
                continue
            shown = {name: cell for name, cell in zip(self._names, row, strict=False) if name} or row
            try:
                yield shown, self._instances.make([row[i] for i in self._chosen])
            except BadInput as error:
                yield shown, error
