"""Counts each step's runs, seconds and failures in the worker, and reports them to the front periodically."""

import re
import threading
import time
from collections.abc import Mapping, Sequence

from haizen.runtime.worker import control

_REPORT_SECONDS = 0.5


class Timings:
    def __init__(self, steps: Sequence[str]) -> None:
        self._tokens = {name: re.sub(r"[^A-Za-z0-9_-]", "_", name) for name in steps}
        self._lock = threading.Lock()
        self._counts: dict[str, list[float]] = {}
        threading.Thread(target=self._report, daemon=True).start()

    def add(self, step: str, seconds: float, has_failed: bool) -> None:
        with self._lock:
            counts = self._counts.setdefault(step, [0, 0, 0])
            counts[0] += 1
            counts[1] += seconds
            counts[2] += has_failed

    def as_a_header(self, seconds: Mapping[str, float]) -> str:
        """The value of Server-Timing."""
        return ", ".join([f"{self._tokens[name]};dur={each * 1000:.2f}" for name, each in seconds.items()])

    def _report(self) -> None:
        while True:
            time.sleep(_REPORT_SECONDS)
            with self._lock:
                counts, self._counts = self._counts, {}
            if counts:
                control.report(counts)
