"""The one budget of cores that all deployments share."""

from collections.abc import Callable

from haizen.server.scheduler.lending import Lending


class CoreBudget:
    """Every deployment may always run one batch, so none can starve. Further batches need a spare core."""

    def __init__(self, cores: int) -> None:
        self.cores = cores
        self.in_use = 0
        self.lending = Lending(lambda: self.cores - self.in_use)
        self._waiting: dict[Callable[[], None], None] = {}  # An ordered set.

    def wait_for_a_core(self, dispatch: Callable[[], None]) -> None:
        self._waiting[dispatch] = None

    def release(self, count: int = 1) -> None:
        self.in_use -= count
        while self._waiting and self.in_use < self.cores:
            dispatch = next(iter(self._waiting))
            del self._waiting[dispatch]
            dispatch()
