"""A job's input as records: files, JSON Lines, CSV or a video."""

import contextlib
import functools
import hashlib
import io
import itertools
import json
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any

from haizen.artifacts.objects import Entry, is_as_listed, is_remote, local_copy, read_entry
from haizen.artifacts.remote.buckets import Changed
from haizen.core.errors import BadInput, HaizenError, SetupError, one_line
from haizen.core.messages import Request
from haizen.core.strict import hint
from haizen.modalities.json_object.fields import split_parameters
from haizen.serialization.text import encoding_of
from haizen.server.jobs.batch.answers import Asker
from haizen.server.jobs.batch.layout import Record
from haizen.server.jobs.batch.messages import Start
from haizen.server.jobs.batch.table import Table

VIDEOS = (".mp4", ".mov", ".mkv", ".webm", ".avi", ".m4v")
_LINES, _TABLES = (".jsonl", ".ndjson"), (".csv", ".tsv")
_SPREADSHEETS = (".xls", ".xlsx", ".ods", ".numbers", ".parquet")


@dataclass
class Input:
    total: int | None
    records: Callable[[int], Iterator[Record]]  # Its argument is the number of records to skip.


def suffix_of(name: str) -> str:
    return PurePosixPath(name).suffix.lower()


def fingerprint_of(entries: list[Entry]) -> str:
    digest = hashlib.sha256()
    for entry in entries:
        digest.update(repr(entry).encode(errors="backslashreplace"))
    return digest.hexdigest()


def failing(error: HaizenError) -> Request:
    raise error


def open_input(entries: list[Entry], start: Start, note: Callable[[str], None]) -> Input:
    """Files are one record each, unless all of them are JSON Lines or all are CSV."""
    options, suffixes = start.order.options, {suffix_of(each.address) for each in entries}
    asker = Asker(start.signature, options.parameters)
    _note_unknown_parameters(start, note)
    if suffixes <= set(_SPREADSHEETS) and start.signature.takes not in ("arguments", "request"):
        raise SetupError(f"{entries[0].address} is not a text file; save it as CSV")
    if suffixes <= set(_TABLES):
        tables = open_tables(entries, start, note)
        rows = lambda: (row for table in tables for row in table.rows())  # noqa: E731
        return Input(sum(table.count for table in tables), functools.partial(_values, rows, asker))
    if options.columns or options.header is not None:
        raise SetupError(f"--columns and --header are for CSV, and {options.input} is not")
    if suffixes <= set(_LINES):
        openers = [text_opener(each) for each in entries]
        total = sum(1 for opener in openers for _ in lines_of(opener))
        lines = lambda: (pair for opener in openers for pair in json_lines(opener))  # noqa: E731
        return Input(total, functools.partial(_values, lines, asker))
    if suffixes & {*_LINES, *_TABLES}:
        note(f"{options.input} has files of several kinds, so each is one record; a glob chooses one kind")
    return Input(len(entries), functools.partial(_files, entries, asker, start.body_limit))


def _note_unknown_parameters(start: Start, note: Callable[[str], None]) -> None:
    """A task ignores a parameter that it does not know, so a misspelt one would spoil a whole job unseen."""
    signature = start.signature
    known = [each.name for each in signature.schema.parameters]
    for name in split_parameters(start.order.options.parameters, signature)[1] if known else ():
        if name not in (*known, "signature"):
            note(f"the model ignores the parameter {name[:60]!r}; {hint(name, known, 'parameters')}")


def open_tables(entries: list[Entry], start: Start, note: Callable[[str], None]) -> list[Table]:
    """Opens each CSV file. The first file's columns are found in the others by name, in any order."""
    first = Table(text_opener(entries[0]), entries[0].address, start, note, start.order.options.columns)
    return [
        first,
        *(Table(text_opener(e), e.address, start, lambda _: None, first.columns) for e in entries[1:]),
    ]


def _files(entries: list[Entry], asker: Asker, limit: int, skip: int) -> Iterator[Record]:
    def request(entry: Entry) -> Request:
        return asker.for_file(read_entry(entry, limit), entry.address)

    for entry in itertools.islice(entries, skip, None):
        load = functools.partial(request, entry)
        yield Record(entry.address, load, is_remote(entry.address), asker.wraps_files, entry.name)


def _values(pairs: Callable[[], Iterator[tuple[Any, Any]]], asker: Asker, skip: int) -> Iterator[Record]:
    """Each pair holds the input as the output shows it, and the instance or the error in its place."""
    for number, (shown, instance) in itertools.islice(enumerate(pairs(), 1), skip, None):
        ask = failing if isinstance(instance, HaizenError) else asker.for_value
        yield Record(shown, functools.partial(ask, instance), is_wrapped=True, file_name=f"{number:06}")


class _UnchangedFile(io.FileIO):
    """A file that raises `Changed` rather than return bytes that were written after it was listed."""

    def __init__(self, entry: Entry, name: str) -> None:
        super().__init__(entry.address)
        self._entry, self._name = entry, name

    def readinto(self, buffer: Any, /) -> int | None:
        count = super().readinto(buffer)
        if not is_as_listed(os.fstat(self.fileno()), self._entry):
            raise Changed(self._name)
        return count


def text_opener(entry: Entry) -> Callable[[], IO[str]]:
    """Returns a function that opens the file. Bad UTF-8 becomes surrogates, which the caller must refuse."""
    copy = local_copy(entry)
    with Path(copy.address).open("rb") as file:
        start = file.read(4096)
    encoding = encoding_of(start)
    if b"\0" in start and encoding.startswith("utf-8"):
        raise SetupError(f"{entry.address} holds NUL bytes: is it a binary file, or UTF-16 with no BOM?")

    def opener() -> IO[str]:
        errors = "surrogateescape" if encoding.startswith("utf-8") else "replace"
        file = io.BufferedReader(_UnchangedFile(copy, entry.address))
        return io.TextIOWrapper(file, encoding, errors, newline="")

    return opener


def lines_of(opener: Callable[[], IO[str]]) -> Iterator[str]:
    with opener() as file:
        yield from filter(None, map(str.strip, file))


def json_lines(opener: Callable[[], IO[str]]) -> Iterator[tuple[Any, Any]]:
    for line in lines_of(opener):
        try:
            # The line is parsed as bytes, which allows the byte-order mark that joined files keep.
            value = json.loads(data := line.encode())
        except UnicodeEncodeError:
            yield line.encode(errors="replace").decode(), BadInput("the line is not valid UTF-8")
        except (ValueError, RecursionError) as error:
            yield line, BadInput(f"the line is not valid JSON: {one_line(error)}")
        else:
            shown = value
            with contextlib.suppress(ValueError):
                shown = json.loads(data, parse_constant=str) if "NaN" in line or "Infinity" in line else value
            yield shown, value
