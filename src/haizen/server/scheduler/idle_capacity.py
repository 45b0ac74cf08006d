"""When work in the background, a batch job's or a shadow's, may run."""

import weakref
from collections.abc import Sized
from typing import Protocol


class Load(Protocol):
    @property
    def queue(self) -> Sized: ...

    batches_running: int
    in_the_background: int  # How many of those batches.


class IdleCapacity:
    """It sees all of a front's deployments, private ones too."""

    def __init__(self, cores: int) -> None:
        self._cores = cores
        self.loads: weakref.WeakSet[Load] = weakref.WeakSet()

    def has_room(self) -> bool:
        """No client's request is waiting, and none that is running would lose its core."""
        running = background = 0
        for load in self.loads:
            if load.queue:
                return False
            running += load.batches_running
            background += load.in_the_background
        return running == background or running < self._cores
