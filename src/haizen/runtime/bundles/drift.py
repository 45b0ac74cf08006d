"""Compare a cheap sample of a model's live traffic with its bundle's profile."""

import contextlib
import math
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

import numpy as np

from haizen.core.drift import INPUTS, PREDICTIONS, Drift, report_drift_of
from haizen.runtime.bundles.profile import Profile, read_profile
from haizen.tasks.common.features import Features

_WINDOW, _MIN_OBSERVED = 500, 50
# The average time between observations. After a quiet period, a whole window may be filled at once.
_SECONDS_APART = 0.1
_REFRESH_SECONDS = 2.0


class DriftWatch:
    """Keeps a window of recent observations, and measures their drift from the profile.

    Lanes share one instance without a lock, because a race only adds or loses one observation.
    """

    def __init__(self, profile: Profile) -> None:
        self._profile = profile
        self._window: deque[tuple[Features, Features]] = deque(maxlen=_WINDOW)
        self._due = self.last_seen = self._figured_at = -math.inf
        self._figures: Drift = {}
        report_drift_of(self)

    @classmethod
    def of(cls, folder: Path) -> "DriftWatch | None":
        return cls(profile) if (profile := read_profile(folder)) else None

    def wants_one(self) -> bool:
        """Returns whether the next input should be observed.

        Callers must ask before they run the input, or slow inputs would be sampled more often than quick
        ones.
        """
        now = time.monotonic()
        if now < self._due:
            return False
        self._due = max(self._due, now - _WINDOW * _SECONDS_APART) + _SECONDS_APART
        return True

    def observe(self, features: Callable[[], tuple[Features, Features]]) -> None:
        """Records one observation. `features` returns the features of an input and of its prediction."""
        # A failure to observe must not fail the request.
        with contextlib.suppress(Exception), np.errstate(all="ignore"):
            self._window.append(features())
            self.last_seen = time.monotonic()

    def figures(self) -> Drift:
        now = time.monotonic()
        is_stale = self._figured_at <= self.last_seen and now > self._figured_at + _REFRESH_SECONDS
        if is_stale and len(window := self._window.copy()) >= _MIN_OBSERVED:
            self._figured_at, (inputs, predictions) = now, zip(*window, strict=True)
            sides = (
                (INPUTS, self._profile.inputs, inputs),
                (PREDICTIONS, self._profile.predictions, predictions),
            )
            self._figures = {
                (side, name): figure
                for side, summary, observed in sides
                for name, figure in summary.drift_of(observed).items()
            }
        return self._figures
