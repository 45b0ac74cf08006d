"""Lend idle lanes to the batches that can spread over them, and recall a lane when its core is needed."""

import asyncio
from collections.abc import Callable

from haizen.server.scheduler.replica import Replica

# A core that was freed is lent only after this long, since its client's next request is often on its way.
_IDLE_SECONDS = 0.005


class Lending:
    """A lent lane's core still counts as free, so no request of another model ever waits for it."""

    def __init__(self, free_cores: Callable[[], int]) -> None:
        self._free_cores = free_cores
        # Each replica that wants help, and how to tell whether requests wait for its deployment's lanes.
        self.borrowers: dict[Replica, Callable[[], bool]] = {}
        self._timer: asyncio.TimerHandle | None = None

    def add(self, replica: Replica, is_awaited: Callable[[], bool]) -> None:
        self.borrowers[replica] = is_awaited
        self._lend()

    def settle(self) -> None:
        """Call it whenever a batch has started or ended, or a request has been left waiting."""
        self.borrowers = {each: test for each, test in self.borrowers.items() if each.wants_help}
        spare = self._spare()
        for replica, is_awaited in self.borrowers.items():
            while replica.lent_lanes and (spare < 0 or is_awaited()):
                replica.recall_a_lane()
                spare += 1
        if self._timer:
            self._timer.cancel()
        may_lend = spare > 0 and self.borrowers
        self._timer = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._lend) if may_lend else None

    def _spare(self) -> int:
        return self._free_cores() - sum(each.lent_lanes for each in self.borrowers)

    def _lend(self) -> None:
        able = [each for each, is_awaited in self.borrowers.items() if each.wants_help and not is_awaited()]
        while self._spare() > 0 and (able := [each for each in able if each.free_lanes]):
            min(able, key=lambda each: each.lent_lanes).lend_a_lane()
