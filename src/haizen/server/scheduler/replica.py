"""What a deployment sends work to."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from haizen.core.drift import Drift
from haizen.core.messages import Result
from haizen.core.predictor import Description
from haizen.server.scheduler.queue import QueuedRequest


class Receiver(Protocol):
    """Where a replica's replies go."""

    def on_results(
        self, replica: "Replica", queued_requests: Sequence[QueuedRequest], results: Sequence[Result | None]
    ) -> None:
        """None hands a job back unanswered, because it is long and would have held up a short one."""
        ...

    def on_long(self, queued_requests: Sequence[QueuedRequest]) -> None:
        """That running batch is one that short requests should pass."""
        ...

    def on_piece(self, queued: QueuedRequest, piece: Result, hold: Callable[[bool], None]) -> None:
        """`hold(True)` stops further pieces from that job's lane, and `hold(False)` lets them come."""
        ...

    def on_described(self, replica: "Replica") -> None:
        """Its description's build or reports have changed."""
        ...

    def on_stages(self, replica: "Replica", totals: Mapping[str, float]) -> None:
        """Now and then: its requests' seconds in each stage since it started."""
        ...


class Replica(Protocol):
    """One copy of a predictor. All methods are called on the event loop, and none may block."""

    description: Description  # Once it has started.
    free_lanes: int  # The express lane is not among them.
    has_a_free_express_lane: bool
    batches_given: int
    drift: Drift
    hung: set[
        QueuedRequest
    ]  # If it was ended for making no progress: the jobs of the batches that made none.

    @property
    def pid(self) -> int | None: ...

    async def start(self, receiver: Receiver) -> None:
        """Raises SetupError if the predictor cannot load."""
        ...

    def run(self, queued_requests: Sequence[QueuedRequest], alone: bool) -> None:
        """Needs a free lane. The jobs come back through `on_results`, or stay in `running` if it ends."""
        ...

    def run_express(self, queued_requests: Sequence[QueuedRequest]) -> None:
        """As `run`, on the express lane, which hands back every job that is long."""
        ...

    def running(self) -> list[Sequence[QueuedRequest]]:
        """The batches in its lanes."""
        ...

    def kill(self, reason: str) -> None:
        """`ended` then gives that reason."""
        ...

    async def ended(self) -> str:
        """Waits until the replica is gone, and says why, as in "was ended by SIGKILL"."""
        ...

    async def stop(self) -> None:
        """Ends it at once, whatever its state, and leaves no process."""
        ...
