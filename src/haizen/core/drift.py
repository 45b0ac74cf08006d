"""The drift figures of this process's models, for its heartbeat. `runtime.bundles.drift` computes them."""

import threading
import weakref
from typing import Protocol

INPUTS, PREDICTIONS = "inputs", "predictions"
Drift = dict[tuple[str, str], float]  # Each key is INPUTS or PREDICTIONS, and a feature's name.

# A model counts as replaced if its last request was this much earlier than another model's last request.
_REPLACED_SECONDS = 60


class Watcher(Protocol):
    last_seen: float  # The `time.monotonic` of its latest observation.

    def figures(self) -> Drift: ...


_watchers: "weakref.WeakSet[Watcher]" = weakref.WeakSet()
_lock = threading.Lock()


def report_drift_of(watcher: Watcher) -> None:
    """Includes the watcher's figures in `latest_drift` until the watcher is garbage-collected."""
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
