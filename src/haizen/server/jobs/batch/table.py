"""A CSV file in a batch job: the columns that the model gets, and a record or an error for each row."""

import contextlib
import csv
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

from haizen.core.errors import BadInput, SetupError
from haizen.core.modality import modality_named
from haizen.core.strict import hint
from haizen.modalities.json_object.fields import make_an_object, split_parameters, without_fields
from haizen.modalities.table.csv_layout import NAMES_OF_TEXT, Expected, find_dialect
from haizen.modalities.table.csv_reader import CsvTable, at_line
from haizen.modalities.table.row_values import name_like
from haizen.serialization.text import preview
from haizen.server.jobs.batch.instances import Instances, names_taken_by
from haizen.server.jobs.batch.messages import Start

_SAY_WHICH = "say which with --header or --no-header"


class Table:
    """Reads the whole file once first, so that a fault that would spoil many rows stops the job early."""

    def __init__(
        self,
        opener: Callable[[], IO[str]],
        name: str,
        start: Start,
        note: Callable[[str], None],
        columns: Sequence[str],
    ) -> None:
        csv.field_size_limit(start.body_limit)
        options, signature = start.order.options, start.signature
        signature = without_fields(signature, split_parameters(options.parameters, signature)[0])
        self._opener, self._name, self._signature = opener, name, signature
        self._wanted = names_taken_by(signature)
        with self._failing_the_job():
            self._table = table = self._open(start, columns)
            counts = Counter(bool(cells) for _, cells in table.records())
        self.count, self._width = counts[True], table.width
        for title in table.titles:
            note(f"{name}: {preview(title)} is taken for a title, and left out")
        if table.has_header and options.header is None:
            note(f"{name}: the first row names the columns; --no-header makes it a record")
        if counts[False]:
            note(f"{name}: its empty rows are left out; write NA in a record that has no value")
        self._names = list(map(self._column_name, table.names))
        if signature.takes == "text" and not make_an_object(self._names, signature):
            # The table has texts alone, so the output spells its columns as its header does.
            self._wanted, self._names = [], [name.strip() for name in table.names]
        self._chosen = self._choose(columns)
        names = [self._names[i] for i in self._chosen if i < len(self._names)]
        are_chosen = bool(options.columns or (options.header and table.width == 1))
        self._instances = Instances(name, signature, names, len(self._chosen), are_chosen)
        self._instances.has_decimal_commas = table.has_decimal_commas(self._places_of_numbers(names))
        self.columns = names or columns
        if len(self._names) > 1:
            note(f"{name}: the model gets, in this order: {', '.join(self.columns)[:300]}")

    def _open(self, start: Start, columns: Sequence[str]) -> CsvTable:
        options, expected = start.order.options, Expected.of(self._signature)
        named = [each for each in columns if not each.isdigit()]
        expected = expected._replace(names=list({*expected.names, *named}))
        if options.columns and (len(columns) > 1 or columns[0] not in (*named, "1")):
            expected = expected._replace(width=None)  # The file may have any number of other columns.
        return CsvTable(
            self._lines,
            expected,
            find_dialect(self._lines(), expected, options.delimiter),
            True if named and options.header is None else options.header,
            if_unclear=True if start.order.layout else None,  # The platforms' own jobs ask for a header.
            advice=_SAY_WHICH,
        )

    def _lines(self) -> Iterator[str]:
        with self._opener() as file:
            for number, line in enumerate(file, 1):
                try:
                    line.encode()
                except UnicodeEncodeError:
                    raise BadInput(f"line {number} is not UTF-8; save it as CSV UTF-8") from None
                yield line

    @contextlib.contextmanager
    def _failing_the_job(self) -> Iterator[None]:
        try:
            yield
        except BadInput as error:
            raise SetupError(f"{self._name}: {error}") from None

    def _column_name(self, cell: str) -> str:
        """Returns a header cell as the model spells that column, if they differ only in case and spaces."""
        name = cell.strip()
        return name if name in self._wanted else name_like(name, self._wanted) or name

    def _places_of_numbers(self, names: list[str]) -> list[int]:
        """Returns the columns that may hold numbers, since a comma in a text column is no decimal comma."""
        columns = self._signature.columns
        if not set(names) & set(self._wanted) and len(columns) == len(self._chosen):
            return [place for place, each in zip(self._chosen, columns, strict=True) if each.kind != "text"]
        texts = {each.name for each in columns if each.kind == "text"}
        return [place for place in self._chosen if not names or self._names[place] not in texts]

    def _choose(self, columns: Sequence[str]) -> list[int]:
        signature, names = self._signature, self._names
        if twice := [name for name, count in Counter(filter(None, names)).items() if count > 1]:
            raise SetupError(f"{self._name} has two columns named {twice[0]!r}")
        if columns:
            return list(map(self._position, columns))
        by_name = [names.index(name) for name in self._wanted if name in names]
        needed = signature.schema.instance.get("required", self._wanted)
        if by_name and (signature.takes == "arguments" or set(needed) <= set(names)):
            return by_name
        if signature.takes == "text" and make_an_object(names, signature):
            return by_name
        every = [i for i in range(self._width) if not names or names[i : i + 1] != [""]]
        if not modality_named(signature.takes).is_text or len(every) == 1:
            return every
        if len(text := [i for i, name in enumerate(names) if name.lower() in NAMES_OF_TEXT]) == 1:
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
        """Yields each row as the output shows it, with its instance or the error in its place.

        An empty row is left out. That shifts no answer, since each line of the output shows its own row.
        """
        for number, row in self._table.records():
            if not row:
                continue
            shown: Any = row
            try:
                self._table.check(row)
                shown = {name: cell for name, cell in zip(self._names, row, strict=False) if name} or row
                yield shown, self._instances.make([row[i] for i in self._chosen])
            except BadInput as error:
                yield shown, at_line(number, error)
