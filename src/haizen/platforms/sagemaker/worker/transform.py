"""A Batch Transform's input and output: each object's records go in, and its answers make NAME.out."""

import functools
import gzip
import itertools
import json
import tempfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import msgspec

from haizen.artifacts.objects import Entry, check_unchanged, upload
from haizen.artifacts.remote import buckets
from haizen.core.errors import BadInput, HaizenError, SetupError, TooLarge, one_line
from haizen.core.messages import Request, Result, Target
from haizen.core.settings import MAX_INSTANCES
from haizen.platforms.sagemaker.messages import CODEC, TRANSFORM_LABEL, Transform, reads_several_records
from haizen.server.jobs.batch.inputs import failing, fingerprint_of
from haizen.server.jobs.batch.layout import Record
from haizen.server.jobs.batch.messages import Start


class _Line(msgspec.Struct):
    name: str
    body: bytes = b""
    error: str = ""


class TransformLayout:
    journal: Path | None = None
    total: int | None = None

    def __init__(self, start: Start, note: Callable[[str], None]) -> None:
        self._job = job = msgspec.convert(start.order.settings[TRANSFORM_LABEL], Transform)
        # No output is listed as protected, since SageMaker overwrites.
        given, self.outputs = job.transform_input, list[str]()
        source = given.data_source.s3_data_source
        for address in (source.s3_uri, job.transform_output.s3_output_path):
            if not address.startswith("s3://"):
                raise SetupError(f"{address[:200]!r} is not an s3:// address")
        entries = (_in_a_manifest if source.s3_data_type == "ManifestFile" else _under)(source.s3_uri)
        # The output may lie under the input's prefix, and a resumed job must not read it as input.
        outputs = {self._output_of(each.name) for each in entries}
        self._entries = [each for each in entries if each.address not in outputs]
        if twice := [
            name for name, count in Counter(each.name for each in self._entries).items() if count > 1
        ]:
            raise SetupError(f"two objects of {source.s3_uri} would both be answered in {twice[0]}.out")
        if not self._entries:
            raise SetupError(f"there is no object under {source.s3_uri}")
        self.fingerprint = fingerprint_of(self._entries)
        self._limit = min(job.max_payload_mb << 20 or start.body_limit, start.body_limit)
        strategy = job.batch_strategy
        joins = strategy == "MultiRecord" if strategy else reads_several_records(start.signature)
        self._lines_at_once = MAX_INSTANCES if joins else 1
        named = (b"content-type", given.content_type), (b"accept", job.transform_output.accept)
        self._headers = [(name, value.encode()) for name, value in named if value]
        self._target = Target(job.model_name, 1, "predict", start.body_limit).packed()

    def _output_of(self, name: str) -> str:
        return f"{self._job.transform_output.s3_output_path.rstrip('/')}/{name}.out"

    def records(self, skip: int) -> Iterator[Record]:
        def every() -> Iterator[Record]:
            for entry in self._entries:
                try:
                    for body in self._bodies(entry):
                        yield Record(
                            entry.name, functools.partial(Request, body, self._headers, self._target, CODEC)
                        )
                except (BadInput, TooLarge) as error:
                    yield Record(entry.name, functools.partial(failing, error))

        return itertools.islice(every(), skip, None)

    def _bodies(self, entry: Entry) -> Iterator[bytes]:
        given = self._job.transform_input
        with tempfile.TemporaryDirectory() as folder:
            buckets.service_of(entry.address).download(entry.address, path := Path(folder, "object"))
            check_unchanged(entry)
            try:
                with gzip.open(path) if given.compression_type == "Gzip" else path.open("rb") as file:
                    if given.split_type == "None":
                        yield self._checked(file.read(self._limit + 1))
                    else:
                        yield from self._joined(iter(lambda: file.readline(self._limit + 1), b""))
            except (gzip.BadGzipFile, EOFError, zlib.error) as error:
                raise BadInput(f"it is not whole Gzip data: {one_line(error)}") from None

    def _checked(self, record: bytes) -> bytes:
        if len(record) > self._limit:
            raise TooLarge(f"a record is over {self._limit >> 20} MB (MaxPayloadInMB)")
        return record

    def _joined(self, lines: Iterator[bytes]) -> Iterator[bytes]:
        held: list[bytes] = []
        size = 0
        for line in map(self._checked, filter(bytes.strip, lines)):
            if held and (len(held) == self._lines_at_once or size + len(line) > self._limit):
                yield b"".join(held)
                held, size = [], 0
            held.append(line)
            size += len(line)
        if held:
            yield b"".join(held)

    def line(self, record: Record, outcome: Result | HaizenError, work: Path) -> tuple[Any, bool]:
        if isinstance(outcome, Result) and outcome.status < 300:
            return {"name": record.name, "body": outcome.body}, False
        text = outcome.body[:500].decode(errors="replace").strip() if isinstance(outcome, Result) else outcome
        return {"name": record.name, "error": f"({outcome.status}) {text}"}, True

    def sync(self) -> None:
        pass

    def check_output(self, journal: Path, work: Path) -> None:
        pass

    def publish(self, journal: Path, work: Path) -> None:
        """Uploads the .out files. An object with a bad record gets none, and then fails the job."""
        output, path, failures = self._job.transform_output, work / "object.out", []
        with journal.open("rb") as file:
            lines = (msgspec.json.decode(each, type=_Line) for each in file)
            for name, group in itertools.groupby(lines, lambda line: line.name):
                error = ""
                with path.open("wb") as out:
                    for line in group:
                        error = error or line.error
                        out.write(
                            line.body.removesuffix(b"\n") + b"\n"
                            if output.assemble_with == "Line"
                            else line.body
                        )
                if error:
                    failures.append(f"{name}: {error}")
                else:
                    upload(path, self._output_of(name))
        if failures:
            raise SetupError(f"ClientError: {len(failures)} of the objects failed, first {failures[0]}")


def _under(prefix: str) -> list[Entry]:
    """Lists the objects under a key prefix, which need not end at a slash."""
    key = buckets.split(prefix)[1]

    def name(full: str) -> str:
        is_within = not key or key.endswith("/") or full.startswith(f"{key}/")
        return full.removeprefix(key).lstrip("/") if is_within else full[key.rfind("/") + 1 :]

    found = (each for each in buckets.service_of(prefix).under(prefix) if not each.key.endswith("/"))
    return [
        Entry(buckets.address_of(each.key, prefix), name(each.key), each.size, each.etag) for each in found
    ]


def _in_a_manifest(address: str) -> list[Entry]:
    try:
        first, *names = json.loads(buckets.service_of(address).read(address))
        addresses = {name: first["prefix"] + name for name in names}
    except (ValueError, TypeError, KeyError):
        raise SetupError(f'{address} must be a list like [{{"prefix": "s3://..."}}, "key", ...]') from None

    def entry(name: str) -> Entry:
        if not (stored := buckets.service_of(addresses[name]).head(addresses[name])):
            raise SetupError(f"{address} names {addresses[name]}, which is not there or may not be read")
        return Entry(addresses[name], name, stored.size, stored.etag)

    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(entry, addresses))
