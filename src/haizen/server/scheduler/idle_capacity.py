"""Decide when background work, from a batch job or a shadow, may run."""

import weakref
from collections.abc import Sized
from typing import Protocol


class Load(Protocol):
    @property
    def queue(self) -> Sized: ...

    batches_running: int
    in_the_background: int  # How many of the running batches are background work.


class IdleCapacity:
    """Watches all of a front's deployments, including the private ones."""

    def __init__(self, cores: int) -> None:
        self._cores = cores
        self.loads: weakref.WeakSet[Load] = weakref.WeakSet()

    def has_room(self) -> bool:
        """Returns whether no client's request is waiting, and none that is running would lose its core."""
        running = background = 0
        for load in self.loads:
            if load.queue:
                return False
            running += load.batches_running
            background += load.in_the_background
        return running == background or running < self._cores
