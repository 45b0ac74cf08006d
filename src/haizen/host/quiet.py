"""Keep dependencies from calling out, and from talking over our own messages."""

import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from haizen.core.redaction import text_without_url_secrets


def disable_telemetry() -> None:
    """Call before importing an engine or a hub client."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    # OpenVINO and NNCF use their own silent stubs when this import fails.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]


def debugging() -> bool:
    return bool(os.environ.get("HAIZEN_DEBUG"))


def to_standard_error(line: str) -> None:
    """Progress goes there, which leaves standard output for answers."""
    with suppress(OSError):  # A log that is full or closed is no reason to fail a request.
        print(text_without_url_secrets(line), file=sys.stderr, flush=True)


_write_message: Callable[[str], None] = lambda message: to_standard_error(f"haizen: {message}")  # noqa: E731


def say(message: str) -> None:
    _write_message(text_without_url_secrets(message))


def say_through(write: Callable[[str], None]) -> None:
    """For a command that keeps a log of its own."""
    global _write_message
    _write_message = write


class Seldom:
    """For a fault that may recur with every request."""

    _QUIET_SECONDS = 60

    def __init__(self) -> None:
        self._said_at = -math.inf

    def warn(self, message: str) -> None:
        if time.monotonic() - self._said_at > self._QUIET_SECONDS:
            self._said_at = time.monotonic()
            say(f"warning: {message}")


@contextmanager
def silenced() -> Iterator[None]:
    """Drop all that this process prints, native code included, unless HAIZEN_DEBUG is set."""
    if debugging():
        yield
        return
    saved = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    sink = os.open(os.devnull, os.O_WRONLY)
    try:
        for descriptor in saved:
            os.dup2(sink, descriptor)
        yield
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        for descriptor, original in saved.items():
            os.dup2(original, descriptor)
            os.close(original)
        os.close(sink)
