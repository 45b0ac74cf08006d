"""Jobs, and the bounded queue in which they wait."""

import asyncio
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from haizen.core.errors import Overloaded
from haizen.core.messages import Request, Result
from haizen.core.settings import MB, Limits

_MAX_BATCH_BYTES = 16 * MB


@dataclass(slots=True, eq=False)
class Job:
    """A request on its way through a deployment. `result` gets exactly one Result or HaizenError."""

    request: Request
    result: "asyncio.Future[Result]"
    queued_at: float
    deadline: asyncio.TimerHandle | None = None
    # While a worker has the job: tells that worker to drop it.
    recall: Callable[["Job"], None] | None = None
    # It was in a worker that died, so it is retried with a worker to itself.
    is_suspect: bool = False


class JobQueue:
    def __init__(self, name: str, limits: Limits) -> None:
        self._name, self._limits = name, limits
        self._jobs: deque[Job] = deque()
        self.bytes = 0

    def __len__(self) -> int:
        return len(self._jobs)

    @property
    def next_is_suspect(self) -> bool:
        return self._jobs[0].is_suspect

    def check_room(self, size: int) -> None:
        if len(self._jobs) >= self._limits.queue_requests:
            raise Overloaded(f"{self._name} already has {len(self._jobs)} requests waiting; try again soon")
        if self._jobs and self.bytes + size > self._limits.queue_bytes:
            raise Overloaded(f"{self._name} already has {self.bytes // MB} MB waiting; try again soon")

    def add(self, job: Job) -> None:
        """A suspect goes first: it has waited its turn once."""
        (self._jobs.appendleft if job.is_suspect else self._jobs.append)(job)
        self.bytes += len(job.request.body)

    def remove(self, job: Job) -> None:
        self._jobs.remove(job)
        self.bytes -= len(job.request.body)

    def take(self, count: int) -> list[Job]:
        """Up to `count` jobs from the front, and fewer if they are large."""
        taken: list[Job] = []
        size = 0
        while self._jobs and len(taken) < count and size < _MAX_BATCH_BYTES:
            taken.append(self._jobs.popleft())
            size += len(taken[-1].request.body)
        self.bytes -= size
        return taken

    def waiting(self) -> list[Job]:
        return list(self._jobs)
