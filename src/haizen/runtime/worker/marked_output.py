"""For JSON logs: each line that Python code prints ends with the ids of the requests that it works for."""

import io
import re
import sys
import threading
from typing import Any

from haizen.runtime.worker.batch_trace import BATCH_TRACE

_LINE_END = re.compile(r"\r\n|\r|\n")
_MAX_HELD = 8192


class _Marked(io.TextIOWrapper):
    def __init__(self, buffer: Any, mark: str) -> None:
        super().__init__(buffer, "utf-8", "backslashreplace", line_buffering=True)
        self._mark, self._thread, self._lock = mark, threading.local(), threading.RLock()

    def write(self, text: str) -> int:
        """Holds back each thread's unfinished line, which could otherwise be given another thread's ids."""
        *lines, rest = _LINE_END.split(getattr(self._thread, "held", "") + text)
        if len(rest) > _MAX_HELD:
            lines, rest = [*lines, rest], ""
        self._thread.held = rest
        if lines:
            batch_trace = BATCH_TRACE.get()
            end = f"{self._mark}{batch_trace.request_ids}\n" if batch_trace else "\n"
            with self._lock:
                super().write("".join(line + end for line in lines if line))
        return len(text)


def mark_the_output(mark: str) -> None:
    """Makes stdout and stderr end each line with `mark` and the request ids.

    The mark is a secret, so that printed text cannot forge ids.
    """
    sys.stdout, sys.stderr = _Marked(sys.stdout.buffer, mark), _Marked(sys.stderr.buffer, mark)
