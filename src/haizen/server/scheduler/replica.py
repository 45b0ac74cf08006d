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
        """Takes a batch's results. None hands back a long request that would have delayed a short one."""
        ...

    def on_long(self, queued_requests: Sequence[QueuedRequest]) -> None:
        """Reports that a running batch is long, so that short requests may pass it."""
        ...

    def on_help_wanted(self, replica: "Replica") -> None:
        """Reports that a running batch can spread over the replica's idle lanes."""
        ...

    def on_lane_back(self) -> None:
        """Reports that a lane that was lent is free again."""
        ...

    def on_piece(self, queued: QueuedRequest, piece: Result, hold: Callable[[bool], None]) -> None:
        """Takes a piece of a streamed reply. `hold(True)` pauses its lane, and `hold(False)` resumes it."""
        ...

    def on_described(self, replica: "Replica") -> None:
        """Reports that the build or the reports in the replica's description have changed."""
        ...

    def on_stages(self, replica: "Replica", totals: Mapping[str, float]) -> None:
        """Periodically reports the replica's total seconds in each stage since it started."""
        ...


class Replica(Protocol):
    """One copy of a predictor. All methods are called on the event loop, and none may block."""

    description: Description  # This is set once the replica has started.
    free_lanes: int  # This count leaves out the express lane.
    has_a_free_express_lane: bool
    batches_given: int
    drift: Drift
    hung: set[
        QueuedRequest
    ]  # If the replica was killed as hung, these are the requests of the batches that made no progress.

    @property
    def pid(self) -> int | None: ...

    @property
    def wants_help(self) -> bool:
        """Whether one of the running batches can spread over idle lanes."""
        ...

    @property
    def lent_lanes(self) -> int:
        """How many lanes are lent and not recalled."""
        ...

    @property
    def has_lanes_away(self) -> bool:
        """Whether any lane is lent, or has yet to come back from a loan."""
        ...

    async def start(self, receiver: Receiver) -> None:
        """Raises SetupError if the predictor cannot load."""
        ...

    def run(self, queued_requests: Sequence[QueuedRequest], alone: bool) -> None:
        """Starts a batch. The caller must check that a lane is free.

        The results arrive through `on_results`. If the replica ends first, the batch stays in `running`.
        """
        ...

    def run_express(self, queued_requests: Sequence[QueuedRequest]) -> None:
        """Works like `run`, but on the express lane, which hands back every long request unanswered."""
        ...

    def lend_a_lane(self) -> None:
        """Lends a free lane to a batch that wants help. It comes back at the latest when that batch ends."""
        ...

    def recall_a_lane(self) -> None:
        """Has a lent lane come back as soon as it has ended the piece that it is running."""
        ...

    def running(self) -> list[Sequence[QueuedRequest]]:
        """Returns the batches that are in the replica's lanes."""
        ...

    def kill(self, reason: str) -> None:
        """Kills the replica. `ended` then returns `reason`."""
        ...

    async def ended(self) -> str:
        """Waits until the replica is gone, and says why, as in "was ended by SIGKILL"."""
        ...

    async def stop(self) -> None:
        """Ends the replica at once, whatever its state, and leaves no process behind."""
        ...
