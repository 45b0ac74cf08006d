"""The deploys that are under way on this front, and the last one of each endpoint if it failed."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from haizen.host.progress import Progress, listening

_FAILURES_KEPT = 100


@dataclass(eq=False)
class Deploy:
    endpoint: str
    source: str
    # The steps are waiting, reading, downloading, compiling and starting. A deploy may skip or repeat any.
    progress: Progress = field(default_factory=lambda: Progress("waiting"))
    started: float = field(default_factory=time.time)
    error: str = ""


class Deploys:
    def __init__(self) -> None:
        self.under_way: list[Deploy] = []
        self.failed: dict[str, Deploy] = {}

    def of(self, name: str) -> list[Deploy]:
        return [each for each in (*self.failed.values(), *self.under_way) if each.endpoint == name]

    def names(self) -> set[str]:
        return {*self.failed, *(each.endpoint for each in self.under_way)}

    @contextlib.contextmanager
    def tracking(self, name: str, source: str) -> Iterator[Deploy]:
        """Lists a deploy while the block runs, with the progress that the block reports."""
        self.under_way.append(deploy := Deploy(name, source))
        try:
            with listening(lambda progress: setattr(deploy, "progress", progress)):
                yield deploy
        finally:
            self.under_way.remove(deploy)

    def succeed(self, deploy: Deploy) -> None:
        """Forgets the failure of an earlier deploy, which failed while this one was under way."""
        if (failed := self.failed.get(deploy.endpoint)) and failed.started < deploy.started:
            del self.failed[deploy.endpoint]

    def fail(self, deploy: Deploy, error: Exception) -> None:
        """The failure is shown until the endpoint's next deploy, or until it is undeployed."""
        deploy.error = str(error)
        self.failed.pop(deploy.endpoint, None)
        self.failed[deploy.endpoint] = deploy
        if len(self.failed) > _FAILURES_KEPT:
            del self.failed[next(iter(self.failed))]
