"""Each endpoint's latest lines, for `haizen logs`."""

import itertools
import logging
import time
from collections import deque
from typing import Any

from haizen.host.log import endpoint_of, message_of

_LINES = 2000
_LINE_CHARACTERS = 2000
_NAMES = 1000


class Logs:
    def __init__(self) -> None:
        self._lines: dict[str, deque[tuple[int, float, str, str]]] = {}
        self._numbers = itertools.count(1)

    def __contains__(self, name: str) -> bool:
        return name in self._lines

    def open(self, name: str) -> None:
        if name not in self._lines:
            if len(self._lines) >= _NAMES:
                del self._lines[next(iter(self._lines))]
            self._lines[name] = deque(maxlen=_LINES)

    def add(self, name: str, text: str, version: str = "") -> None:
        """A line with no version is the server's own."""
        self.open(name)
        self._lines[name].append((next(self._numbers), time.time(), version, text[:_LINE_CHARACTERS]))

    def add_record(self, record: logging.LogRecord) -> None:
        if name := endpoint_of(record):
            self.add(name, message_of(record))

    def read(self, name: str, after: int, count: int) -> list[dict[str, Any]]:
        lines = [line for line in self._lines.get(name, ()) if line[0] > after]
        keys = "number", "time", "version", "text"
        return [dict(zip(keys, line, strict=True)) for line in lines[max(0, len(lines) - count) :]]
