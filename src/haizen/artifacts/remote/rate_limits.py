"""Waits as long as a busy server asks, up to a limit."""

import contextlib
import re
import time
from email.utils import parsedate_to_datetime
from typing import Protocol

from haizen.host.log import log

# This is the total wait for one request. The hub's rate limit has windows of five minutes.
MAX_WAIT_SECONDS = 330
_MAX_WAITS = 8
_EXHAUSTED = re.compile(r"\b(?:r|remaining)=0\s*[;,]\s*(?:t|reset)=(\d{1,9})")


class Headers(Protocol):
    def get(self, name: str, /) -> str | None: ...


def seconds_asked(headers: Headers) -> float | None:
    """The longest wait that Retry-After or RateLimit asks for, if either does."""
    after = (headers.get("Retry-After") or "").strip()
    waits = [float(each) for each in _EXHAUSTED.findall(headers.get("RateLimit") or "")]
    if re.fullmatch(r"[0-9]{1,9}(\.[0-9]*)?", after):
        waits.append(float(after))
    elif after:
        with contextlib.suppress(ValueError, OverflowError):
            waits.append(max(parsedate_to_datetime(after).timestamp() - time.time(), 0))
    return max(waits, default=None)


class RetryBudget:
    """Limits how often and how long one request waits."""

    def __init__(self, name: str) -> None:
        self._name, self._count, self._seconds = name, 0, 0.0

    def wait(self, seconds: float) -> bool:
        """Sleeps, or returns False at once if that exceeds the budget: an earlier try would be refused."""
        self._count, self._seconds = self._count + 1, self._seconds + seconds
        if self._count > _MAX_WAITS or self._seconds > MAX_WAIT_SECONDS:
            return False
        log.info(f"{self._name}: the server is busy, and asks to wait {seconds:,.0f} s")
        time.sleep(seconds)
        return True
