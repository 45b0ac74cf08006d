"""TorchServe's log files, under their own names and in their own line formats."""

import contextlib
import itertools
import logging
import os
import sys
import time
from pathlib import Path

from haizen.core.errors import SetupError
from haizen.core.redaction import text_without_url_secrets
from haizen.host.json_log import json_log
from haizen.host.log import (
    line_of,
    print_record,
)

_MAX_BYTES = 100 << 20
_OLD_FILES = 5


def log_folder() -> Path:
    return Path(os.environ.get("LOG_LOCATION") or "logs")


class LogFile:
    """A rotating log file with one write a line. `logging` would cost more than the rest of a request."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._open()
        except OSError as error:
            raise SetupError(f"cannot write {path}: {error.strerror}; set LOG_LOCATION") from None

    def _open(self) -> None:
        self._file = self.path.open("ab", buffering=0)
        self._size = self._file.tell()

    def write(self, line: str) -> None:
        with contextlib.suppress(OSError):  # A full disk is no reason to fail a request.
            self._size += self._file.write(f"{line}\n".encode(errors="backslashreplace"))
            if self._size > _MAX_BYTES:
                self._rotate()

    def _rotate(self) -> None:
        names = [self.path, *(Path(f"{self.path}.{number}") for number in range(1, _OLD_FILES + 1))]
        for newer, older in reversed(list(itertools.pairwise(names))):
            if newer.exists():
                newer.replace(older)
        full = self._file
        self._open()
        full.close()


class Logs:
    def __init__(self, in_the_foreground: bool) -> None:
        folder = log_folder()
        metrics = Path(os.environ.get("METRICS_LOCATION") or folder)
        self.server = LogFile(folder / "ts_log.log")
        self._model, self._access = LogFile(folder / "model_log.log"), LogFile(folder / "access_log.log")
        self.host_metrics = LogFile(metrics / "ts_metrics.log")
        self.model_metrics = LogFile(metrics / "model_metrics.log")
        self._in_the_foreground = in_the_foreground
        self.has_a_terminal = True  # This becomes False when the server detaches.
        self._second, self._its_text = 0, ""
        self._json = json_log()
        if self._json:
            self._json.copy_to = self.server.write

    def now(self) -> str:
        second, milliseconds = divmod(int(time.time() * 1000), 1000)
        if second != self._second:
            self._second, self._its_text = second, time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(second))
        return f"{self._its_text},{milliseconds:03}"

    def message(self, record: logging.LogRecord) -> None:
        text, level = line_of(record), {"ERROR": "ERROR", "WARNING": "WARN "}.get(record.levelname, "INFO ")
        self.server.write(f"{self.now()} [{level}] haizen - {text}")
        if self.has_a_terminal:
            print_record(record)

    def model_line(self, name: str, text: str) -> None:
        line = f"{self.now()} [INFO ] W-{name}-stdout MODEL_LOG - {text}"
        self._model.write(line)
        if self._json:  # The JSON log already has this line.
            return
        self.server.write(line)
        if self._in_the_foreground:
            with contextlib.suppress(OSError, UnicodeError):
                print(line, file=sys.stdout, flush=True)

    def access(self, client: str, request: str, status: int, seconds: float) -> None:
        request = text_without_url_secrets(request)  # A registration has the model's URL in its query.
        self._access.write(f'{self.now()} - /{client} "{request}" {status} {seconds * 1000:.0f}')
