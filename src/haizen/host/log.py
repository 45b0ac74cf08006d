"""haizen's own messages, through the `logging` module. By default they go to standard error."""

import logging
import math
import sys
import time
from collections.abc import Callable
from contextlib import suppress

from haizen.core.redaction import text_without_url_secrets


class _OwnLogger(logging.Logger):
    """A logger that users' logging configuration cannot switch off.

    Users' code sets up `logging` as it likes, in workers and around `haizen.load`. `dictConfig` disables
    every logger that `getLogger` has made, so this logger is made directly. It also ignores
    `logging.disable`.
    """

    def isEnabledFor(self, level: int) -> bool:
        return level >= self.level


log: logging.Logger = _OwnLogger("haizen", logging.INFO)


class EndpointLog(logging.LoggerAdapter[logging.Logger]):
    """Messages about one endpoint. They start with its name, and `haizen logs NAME` shows them too."""

    def __init__(self, endpoint: str) -> None:
        super().__init__(log, {"endpoint": endpoint})


def endpoint_of(record: logging.LogRecord) -> str:
    return getattr(record, "endpoint", "")


def message_of(record: logging.LogRecord) -> str:
    return text_without_url_secrets(record.getMessage())


def line_of(record: logging.LogRecord) -> str:
    """Formats a record as "warning: NAME: the message". An INFO record shows no level."""
    level = record.levelname.lower() if record.levelno > logging.INFO else ""
    return ": ".join(filter(None, (level, endpoint_of(record), message_of(record))))


def to_standard_error(line: str) -> None:
    """Prints a line that is no log record, such as a worker's own output, without the secrets in its URLs."""
    _print(text_without_url_secrets(line))


def print_record(record: logging.LogRecord) -> None:
    _print(f"haizen: {line_of(record)}")


def _print(line: str) -> None:
    """Prints to standard error, which leaves standard output free for answers."""
    with suppress(OSError):  # A log that is full or closed is no reason to fail a request.
        print(line, file=sys.stderr, flush=True)


class CallingHandler(logging.Handler):
    def __init__(self, write: Callable[[logging.LogRecord], None]) -> None:
        super().__init__()
        self._write = write

    def emit(self, record: logging.LogRecord) -> None:
        self._write(record)


_output = CallingHandler(print_record)
log.addHandler(_output)


def replace_output(write: Callable[[logging.LogRecord], None]) -> None:
    """Sends the messages to `write`, in place of wherever they were printed so far."""
    global _output
    log.removeHandler(_output)
    log.addHandler(_output := CallingHandler(write))


class LogThrottle:
    """Limits the warnings about a fault that may recur with every request, so that they fill no disk."""

    _REMEMBERED = 100

    def __init__(self, quiet_seconds: float = 60) -> None:
        self._quiet_seconds = quiet_seconds
        self._warned_at: dict[str, float] = {}

    def warn(self, message: str, subject: str = "") -> None:
        """Logs the warning, unless the same `subject` had one within the last `quiet_seconds`."""
        now = time.monotonic()
        if now - self._warned_at.get(subject, -math.inf) >= self._quiet_seconds:
            recent = list(self._warned_at.items())[-self._REMEMBERED :]
            self._warned_at = {**dict(recent), subject: now}
            log.warning(message)
