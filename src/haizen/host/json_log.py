"""--log-format json: all that a server and its children write, as one JSON object a line."""

import atexit
import contextlib
import io
import logging
import os
import re
import sys
import threading
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from haizen.core.redaction import text_without_keys
from haizen.host.log import endpoint_of, message_of, replace_output

_LEVEL = re.compile(r"(?:haizen: )?(?:(warning|error): +)?", re.IGNORECASE)
_MAX_LINE_BYTES = 64 * 1024
_FLUSH_SECONDS = 0.5


class JsonLog:
    """Writes the log as JSON lines. Any thread may call it."""

    def __init__(self) -> None:
        self.copy_to: Callable[[str], None] | None = None
        self._terminal: io.BufferedWriter | None = os.fdopen(os.dup(2), "wb")
        self._lock = threading.RLock()
        self._reader: threading.Thread

    def write(self, level: str, source: str, message: str, **fields: object) -> None:
        """Fields that are None are left out."""
        now = datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        message = text_without_keys(message).encode(errors="backslashreplace").decode()
        record: dict[str, object] = {"time": now, "level": level, "source": source, "message": message}
        line = msgspec.json.encode(record | {k: v for k, v in fields.items() if v is not None})
        with self._lock, contextlib.suppress(OSError):  # A full log is no reason to fail a request.
            if self.copy_to:
                self.copy_to(line.decode())
            if self._terminal:
                self._terminal.write(line + b"\n")
                self._terminal.flush()

    def from_the_server(self, record: logging.LogRecord) -> None:
        message = ": ".join(filter(None, (endpoint_of(record), message_of(record)))).rstrip()
        self.write(record.levelname.lower(), "server", message, endpoint=endpoint_of(record) or None)

    def from_text(self, text: str) -> None:
        """Logs what a library or a child process printed. A leading "warning:" or "error:" sets the level."""
        start = _LEVEL.match(text)
        assert start
        if message := text[start.end() :].rstrip():
            self.write((start[1] or "info").lower(), "server", message)

    def from_a_worker(self, line: str, ids: list[str], endpoint: str, step: str, version: str) -> None:
        """Logs a line that a worker printed. `ids` are the request ids of the batch that printed it."""
        whose = {"request_id": ids[0]} if len(ids) == 1 else {"request_ids": ids or None}
        self.write("info", "worker", line, endpoint=endpoint, step=step or None, version=version, **whose)

    def leave_the_terminal(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            terminal, self._terminal = self._terminal, None
            if terminal:
                terminal.close()

    def catch_other_output(self) -> None:
        """Redirects the output of native code and of child processes, such as the compiler, into this log.

        Call it again after a fork, which the reading thread does not survive.
        """
        reading, writing = os.pipe()
        for descriptor in (1, 2):
            os.dup2(writing, descriptor)
        os.close(writing)
        self._reader = threading.Thread(target=self._read, args=(reading,), daemon=True)
        self._reader.start()

    def _read(self, descriptor: int) -> None:
        with os.fdopen(descriptor, "rb") as pipe:
            while line := pipe.readline(_MAX_LINE_BYTES):
                self.from_text(line.decode(errors="backslashreplace"))

    def finish(self) -> None:
        with Path(os.devnull).open("wb") as nothing:
            for descriptor in (1, 2):
                os.dup2(nothing.fileno(), descriptor)
        self._reader.join(_FLUSH_SECONDS)


class _Messages(io.TextIOBase):
    """Replaces `sys.stderr`, so that a message of several lines is one record and none is lost at exit."""

    def __init__(self, log: JsonLog) -> None:
        self._log, self._thread = log, threading.local()

    def write(self, text: str) -> int:
        self._thread.text = getattr(self._thread, "text", "") + text
        if text.endswith("\n"):
            message, self._thread.text = self._thread.text, ""
            self._log.from_text(message)
        return len(text)

    def fileno(self) -> int:
        return 2


_log: JsonLog | None = None


def json_log() -> JsonLog | None:
    """Returns the JSON log, or None if this process logs plain text."""
    return _log


def log_json_from_now_on() -> None:
    global _log
    sys.stdout.flush()
    _log = JsonLog()
    replace_output(_log.from_the_server)
    sys.stderr = _Messages(_log)
    _log.catch_other_output()
    atexit.register(_log.finish)
