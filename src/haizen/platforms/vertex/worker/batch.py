"""A BatchPredictionJob's input and output files."""

import functools
import itertools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from haizen.artifacts.objects import find_entries, is_remote, read_entry, upload
from haizen.artifacts.remote.buckets import Missing
from haizen.core.errors import BadInput, HaizenError, SetupError
from haizen.core.messages import Request, Result
from haizen.platforms.vertex.common import rpc_status
from haizen.server.jobs.batch.answers import Asker, prediction_in
from haizen.server.jobs.batch.inputs import (
    failing,
    fingerprint_of,
    json_lines,
    lines_of,
    open_tables,
    text_opener,
)
from haizen.server.jobs.batch.layout import Record
from haizen.server.jobs.batch.messages import Start
from haizen.server.jobs.batch.notices import notices_field


class _Line(msgspec.Struct):
    error: Any = None


class VertexLayout:
    journal: Path | None = None

    def __init__(self, start: Start, note: Callable[[str], None]) -> None:
        job = start.order.settings["vertex.job"]
        given, self._config = job["inputConfig"], job.get("instanceConfig") or {}
        self._format, self._limit = given["instancesFormat"], start.body_limit
        self._asker = Asker(start.signature, start.order.options.parameters)
        self._output = start.order.options.output
        self.outputs = [self._output]
        self._folder = start.order.settings.get("vertex.folder", "")
        entries = [entry for uri in given["gcsSource"]["uris"] for entry in find_entries(self._place(uri))]
        self.fingerprint = fingerprint_of(entries)
        self._openers = list(map(text_opener, entries))
        self._order: list[str] = []
        self.total: int | None
        if self._format == "csv":
            self._tables = open_tables(entries, start, note)
            self.total = sum(table.count for table in self._tables)
        else:
            self.total = sum(1 for opener in self._openers for _ in lines_of(opener))

    def _place(self, address: str) -> str:
        """Resolves a relative path against the working directory from which the job was created."""
        return address if "://" in address else os.path.join(self._folder, os.path.expanduser(address))  # noqa: PTH111, PTH118

    def records(self, skip: int) -> Iterator[Record]:
        return itertools.islice(self._files() if self._format == "file-list" else self._values(), skip, None)

    def _files(self) -> Iterator[Record]:
        for address in (line for opener in self._openers for line in lines_of(opener)):
            load = functools.partial(self._file, self._place(address))
            yield Record({"instance": address}, load, is_remote(address), self._asker.wraps_files)

    def _file(self, address: str) -> Request:
        try:
            entries = find_entries(address)
        except Missing as error:
            raise BadInput(str(error)) from None
        if [each.address for each in entries] != [address]:
            raise BadInput(f"{address} is not one file")
        return self._asker.for_file(read_entry(entries[0], self._limit), address)

    def _values(self) -> Iterator[Record]:
        if self._format == "csv":
            pairs = (pair for table in self._tables for pair in table.rows())
        else:
            pairs = (pair for opener in self._openers for pair in json_lines(opener))
        for shown, instance in pairs:
            name = {"instance": shown}
            if self._format == "jsonl" and self._config and not isinstance(instance, HaizenError):
                try:
                    name, instance = self._reshaped(instance)
                except BadInput as error:
                    instance = error
            ask = failing if isinstance(instance, HaizenError) else self._asker.for_value
            yield Record(name, functools.partial(ask, instance), is_wrapped=True)

    def _reshaped(self, instance: Any) -> tuple[dict[str, Any], Any]:
        config = self._config
        key, included = config.get("keyField"), config.get("includedFields")
        left_out = {key, *config.get("excludedFields", ())} - {None}
        if not isinstance(instance, dict):
            if included or left_out:
                raise BadInput("the job names fields, and this instance is not an object")
            return {"instance": instance}, instance
        if missing := {*(included or ()), *([key] if key else ())} - instance.keys():
            raise BadInput(f"the instance has no field {min(missing)!r}")
        fields = {name: instance[name] for name in included or instance if name not in left_out}
        shaped: Any = fields
        # An object's keys have no order, so the first instance's order is used for all.
        if config.get("instanceType") == "array":
            self._order = self._order or list(fields)
            if fields.keys() != set(self._order):
                raise BadInput(f"the instance's fields are not those of the first: {', '.join(self._order)}")
            shaped = [fields[name] for name in self._order]
        return {"key": instance[key]} if key else {"instance": instance}, shaped

    def line(self, record: Record, outcome: Result | HaizenError, work: Path) -> tuple[Any, bool]:
        try:
            if isinstance(outcome, HaizenError):
                raise outcome
            prediction = prediction_in(outcome, record.is_wrapped)
            return record.name | {"prediction": prediction} | notices_field(outcome), False
        except HaizenError as error:
            return record.name | {"error": {"code": rpc_status(error.status)[1], "message": str(error)}}, True

    def sync(self) -> None:
        pass

    def check_output(self, journal: Path, work: Path) -> None:
        pass

    def publish(self, journal: Path, work: Path) -> None:
        results, errors = (work / f"prediction.{kind}-00000-of-00001" for kind in ("results", "errors_stats"))
        with journal.open("rb") as lines, results.open("wb") as good, errors.open("wb") as bad:
            for line in lines:
                (bad if msgspec.json.decode(line, type=_Line).error else good).write(line)
        for path in (results, errors):
            upload(path, f"{self._output}/{path.name}")
        if not results.stat().st_size:
            raise SetupError(f"no record was answered; see {self._output}/{errors.name}")
