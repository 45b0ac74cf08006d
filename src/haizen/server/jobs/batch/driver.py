"""Run a job: keep a window of records with the model, and write their lines in order."""

import functools
import json
import os
import select
import socket
import time
import traceback
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, BinaryIO, NoReturn

import msgspec

from haizen.core.errors import HaizenError, SetupError, TooLarge
from haizen.core.messages import Request, Result
from haizen.core.settings import MB
from haizen.host.child import explain
from haizen.host.quiet import debugging
from haizen.runtime import framing
from haizen.server.jobs.batch import messages
from haizen.server.jobs.batch.checkpoint import Checkpoint
from haizen.server.jobs.batch.layout import Record, layout_for
from haizen.server.jobs.batch.notices import notices_in, unseen_columns, warnings_for

_CHECKPOINT_SECONDS = 1.0
_PROGRESS_SECONDS = 0.2
_WINDOW_BYTES = 64 * MB
_FETCHED_AHEAD = 8


def drive(connection: socket.socket) -> NoReturn:
    problem = ""
    try:
        _Driver(connection).run()
    except Exception as error:
        if debugging():
            traceback.print_exc()
        problem = explain(error)
    try:
        connection.sendall(framing.frame((messages.END, problem)))
    finally:
        os._exit(0)


class _Driver:
    def __init__(self, connection: socket.socket) -> None:
        self._on_a_lull: Callable[[], None] = lambda: None
        self._connection, self._messages = connection, self._receive(connection)
        self._start = start = msgspec.json.decode(next(self._messages), type=messages.Start)
        self._layout = layout_for(start, lambda text: self._send(messages.NOTE, text))
        self._checkpoint = Checkpoint(start.order, self._layout)
        self._mark = self._checkpoint.mark
        self._out: deque[tuple[Record, int]] = (
            deque()
        )  # The records in flight, each with its size. The first is the next to be written.
        self._bytes_out = 0
        self._outcomes: dict[int, Result | HaizenError] = {}
        self._saved_at = self._told_at = time.monotonic()

    def _receive(self, connection: socket.socket) -> Iterator[Any]:
        buffer = bytearray()
        while True:
            yield from framing.take_frames(buffer)
            if not select.select([connection], [], [], _CHECKPOINT_SECONDS)[0]:
                self._on_a_lull()
            if not (chunk := connection.recv(1 << 18)):
                return
            buffer += chunk

    def _send(self, *message: Any) -> None:
        self._connection.sendall(framing.frame(message))

    def run(self) -> None:
        checkpoint, mark = self._checkpoint, self._mark
        if mark.is_finished:
            self._send(messages.NOTE, "this job is already done; --overwrite runs it again")
        else:
            if mark.done:
                self._send(messages.NOTE, f"resuming after {mark.done:,} records")
            self._tell()
            checkpoint.journal.parent.mkdir(parents=True, exist_ok=True)
            with checkpoint.journal.open("ab") as journal:
                journal.truncate(mark.size)
                self._on_a_lull = functools.partial(self._catch_up, journal)
                try:
                    self._answer_all(journal)
                except SetupError:
                    # Progress is saved, so that a job that a storage error stopped resumes from its last
                    # line.
                    self._catch_up(journal)
                    raise
                self._catch_up(journal)
            checkpoint.check_the_output()
            self._layout.publish(checkpoint.journal, checkpoint.work)
        checkpoint.finish()
        for warning in warnings_for(mark.notices, mark.unseen_columns):
            self._send(messages.WARNING, warning)
        self._send(messages.PROGRESS, mark.done, mark.failed, mark.done, mark.notices)

    def _answer_all(self, journal: BinaryIO) -> None:
        for number, (record, loaded) in enumerate(self._loaded(), self._mark.done):
            size = 0 if isinstance(loaded, HaizenError) else len(loaded.body)
            while self._out and (
                len(self._out) >= self._start.window or self._bytes_out + size > _WINDOW_BYTES
            ):
                self._write_the_first(journal)
            self._out.append((record, size))
            self._bytes_out += size
            if isinstance(loaded, HaizenError):
                self._outcomes[number] = loaded
            else:
                self._send(messages.ASK, number, tuple(loaded))
        while self._out:
            self._write_the_first(journal)

    def _loaded(self) -> Iterator[tuple[Record, Request | HaizenError]]:
        ahead: deque[tuple[Record, Future[Request | HaizenError]]] = deque()
        with ThreadPoolExecutor(_FETCHED_AHEAD) as pool:
            for record in self._layout.records(self._mark.done):
                if not record.is_remote and not ahead:
                    yield record, self._load(record)
                    continue
                ahead.append((record, pool.submit(self._load, record)))
                if len(ahead) > _FETCHED_AHEAD:
                    first, loading = ahead.popleft()
                    yield first, loading.result()
            yield from ((record, loading.result()) for record, loading in ahead)

    def _load(self, record: Record) -> Request | HaizenError:
        try:
            request = record.request()
        except SetupError:
            # The storage is at fault and not the record, so the job stops and can retry the record when it
            # resumes.
            raise
        except HaizenError as error:
            return error.with_traceback(None)
        if len(request.body) > self._start.body_limit:
            return TooLarge(f"the record is over the limit of {self._start.body_limit / MB:g} MB")
        return request

    def _write_the_first(self, journal: BinaryIO) -> None:
        mark = self._mark
        while mark.done not in self._outcomes:
            number, result = next(self._messages)
            self._outcomes[number] = Result(*result)
        record, size = self._out.popleft()
        self._bytes_out -= size
        outcome = self._outcomes.pop(mark.done)
        line, has_failed = self._layout.line(record, outcome, self._checkpoint.work)
        data = _as_json(line) + b"\n"
        journal.write(data)
        mark.done, mark.failed, mark.size = mark.done + 1, mark.failed + has_failed, mark.size + len(data)
        mark.crc, now = zlib.crc32(data, mark.crc), time.monotonic()
        if notices := notices_in(outcome):
            for counts, names in ((mark.notices, notices), (mark.unseen_columns, unseen_columns(notices))):
                counts.update({name: counts.get(name, 0) + 1 for name in names})
        if now - self._saved_at > _CHECKPOINT_SECONDS:
            self._save(journal)
        if now - self._told_at > _PROGRESS_SECONDS:
            journal.flush()
            self._tell()

    def _catch_up(self, journal: BinaryIO) -> None:
        """Saves and reports the finished records, so that they do not wait for a slow record after them."""
        self._save(journal)
        self._tell()

    def _save(self, journal: BinaryIO) -> None:
        journal.flush()
        self._checkpoint.check_the_journal(journal)
        os.fsync(journal.fileno())
        self._layout.sync()
        self._checkpoint.save()
        self._saved_at = time.monotonic()

    def _tell(self) -> None:
        self._send(
            messages.PROGRESS, self._mark.done, self._mark.failed, self._layout.total, self._mark.notices
        )
        self._told_at = time.monotonic()


def _as_json(line: dict[str, Any]) -> bytes:
    try:
        return msgspec.json.encode(line)
    except UnicodeEncodeError:  # A file's name need not be Unicode, and Python's own JSON can escape any.
        items = (
            (name, bytes(value) if isinstance(value, msgspec.Raw) else json.dumps(value).encode())
            for name, value in line.items()
        )
        return b"{%s}" % b",".join(b'"%s":%s' % (name.encode(), value) for name, value in items)
