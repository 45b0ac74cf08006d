"""The drift figures of this process's models, for its heartbeat. `runtime.bundles.drift` computes them."""

import threading
import weakref
from typing import Protocol

INPUTS, PREDICTIONS = "inputs", "predictions"
Drift = dict[tuple[str, str], float]  # By one of those two, and a feature.

# A model that no request has reached this long before another's last is taken to have been replaced.
_REPLACED_SECONDS = 60


class Watcher(Protocol):
    last_seen: float  # The `time.monotonic` of its latest observation.

    def figures(self) -> Drift: ...


_watchers: "weakref.WeakSet[Watcher]" = weakref.WeakSet()
_lock = threading.Lock()


def report_drift_of(watcher: Watcher) -> None:
    """For as long as it lives."""
    with _lock:
        _watchers.add(watcher)


def latest_drift() -> Drift:
    """Where models share a feature, as in a pipeline, the highest figure counts."""
    with _lock:
        watchers = list(_watchers)
    since = max((each.last_seen for each in watchers), default=0) - _REPLACED_SECONDS
    highest: Drift = {}
    for watcher in watchers:
        for key, figure in watcher.figures().items() if watcher.last_seen > since else ():
            highest[key] = max(figure, highest.get(key, 0))
    return highest
