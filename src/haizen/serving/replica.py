"""What a deployment sends work to."""

from collections.abc import Callable, Sequence
from typing import Protocol

from haizen.core.messages import Result
from haizen.core.predictor import Description
from haizen.serving.queue import Job

OnResults = Callable[["Replica", Sequence[Job], Sequence[Result]], None]


class Replica(Protocol):
    """One copy of a predictor. All methods are called on the event loop, and none may block."""

    free_lanes: int

    async def start(self, on_results: OnResults) -> Description:
        """Raises SetupError if the predictor cannot load."""
        ...

    def run(self, jobs: Sequence[Job], alone: bool) -> None:
        """Needs a free lane. The jobs come back through `on_results`, or from `ended`."""
        ...

    def running(self) -> list[Sequence[Job]]:
        """The batches in its lanes."""
        ...

    async def ended(self) -> str:
        """Waits until the replica is gone, and says why, as in "was ended by SIGKILL"."""
        ...

    async def stop(self) -> None:
        """Ends it at once, whatever its state, and leaves no process."""
        ...
