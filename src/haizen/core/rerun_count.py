"""How many instances this process's guards have run again. A worker sends the total with its heartbeat."""

import threading

RERUNS = "reruns"

_lock, _total = threading.Lock(), 0


def add_one() -> None:
    global _total
    with _lock:
        _total += 1


def totals() -> dict[str, float]:
    return {RERUNS: _total} if _total else {}
