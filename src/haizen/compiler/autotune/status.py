"""What an autotuning worker tells the front: its build, its reports and its log messages."""

import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from haizen.core.predictor import Description, Report

_GATHERING_SECONDS = 0.2
_NEWS = 32


class AutotuneStatus:
    """Collects status changes and sends them in bursts from a timer thread. It is thread-safe."""

    def __init__(self, loaded: Description, tell: Callable[[Description], None]) -> None:
        self._loaded, self._tell = loaded, tell
        self._reports = {report.subject: report for report in loaded.reports}
        self._builds: dict[str, str] = {}
        self._news: list[str] = []
        self._lock = threading.RLock()
        self._is_open = self._is_sending = False

    def open(self) -> None:
        """Allows sending. This must not be called before the worker has told the front that it is ready."""
        self._is_open = True
        self._changed()

    @property
    def description(self) -> Description:
        with self._lock:
            builds = ", ".join(dict.fromkeys(filter(None, self._builds.values())))
            build = self._builds.get("") or " + ".join(filter(None, (self._loaded.build, builds)))
            reports, news = tuple(self._reports.values()), tuple(self._news)
        return replace(self._loaded, build=build, reports=reports, news=news)

    def post(self, subject: str, build: str | None = None, **fields: Any) -> None:
        with self._lock:
            self._reports[subject] = replace(self._reports.get(subject) or Report(subject), **fields)
            if build is not None:
                self._builds[subject] = build
            self._changed()

    def count(self, subject: str, **amounts: int) -> None:
        with self._lock:
            report = self._reports.get(subject) or Report(subject)
            self.post(subject, **{name: getattr(report, name) + more for name, more in amounts.items()})

    def announce(self, subject: str, state: str, build: str | None = None, **fields: Any) -> None:
        """Sets a subject's state in its report, and also writes it to the log."""
        with self._lock:
            self.note(f"{subject or 'the model'} {state}")
            self.post(subject, build, state=state, **fields)

    def note(self, line: str) -> None:
        """Writes a line to the log, without changing any report."""
        with self._lock:
            self._news = [*self._news, line][-_NEWS:]
            self._changed()

    def _changed(self) -> None:
        if self._is_open and not self._is_sending:
            self._is_sending = True
            timer = threading.Timer(_GATHERING_SECONDS, self._send)
            timer.daemon = True
            timer.start()

    def _send(self) -> None:
        # The lock is held while sending, so that an older description cannot overtake a newer one.
        with self._lock:
            self._is_sending = False
            self._tell(self.description)
