"""Warnings for a fault that may recur with every message, and would fill a device's disk."""

import math
import time

from haizen.host.quiet import say

_QUIET_SECONDS = 10
_REMEMBERED = 100


class LogThrottle:
    def __init__(self) -> None:
        self._said_at: dict[str, float] = {}

    def say(self, subject: str, message: str) -> None:
        now = time.monotonic()
        if now - self._said_at.get(subject, -math.inf) >= _QUIET_SECONDS:
            recent = list(self._said_at.items())[-_REMEMBERED:]
            self._said_at = {**dict(recent), subject: now}
            say(f"warning: {message}")
