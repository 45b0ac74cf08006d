"""What a server needs of the place where its records are kept: SQLite, or a database that fronts share."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeVar

from haizen.core.errors import Conflict, NotReady

T = TypeVar("T")


class StateUnavailable(NotReady):
    """The state cannot be reached now. The work has not failed, and this or another front retries it."""

    code = "state_unavailable"


class SnapshotIsGone(Conflict):
    """A record was not stored, because it names a snapshot that the database no longer has."""


class State(ABC):
    """JSON records by kind and name. Reads never wait, and a record that was read must not be altered."""

    is_shared = False  # Whether other fronts write endpoints and jobs too.
    folder: Path  # The state's folder on this machine.

    @abstractmethod
    def all(self, kind: str, form: type[T]) -> dict[str, T]:
        """Returns the records of a kind by name, in the order in which they were first written."""

    @abstractmethod
    def get(self, kind: str, name: str, form: type[T]) -> T | None: ...

    @abstractmethod
    def revision(self) -> object:
        """Returns a value that changes whenever any process writes a record."""

    @abstractmethod
    async def swap(self, kind: str, name: str, record: object | None) -> bool:
        """Stores the record durably, or deletes it if `record` is None, and returns True.

        It returns False and writes nothing if the stored record has changed since this call began. So the
        caller must read and then swap with no `await` between, and must do both again after False. After
        True, no other task has run since reads began to return the new record.
        """

    @abstractmethod
    async def refresh(self) -> None:
        """Makes later reads include every write that any front acknowledged before this call."""

    @abstractmethod
    def watch(self, kind: str, on_change: Callable[[str], None]) -> None:
        """Calls `on_change` with the name of each record that another front changes, once reads show it."""

    @abstractmethod
    async def alone(self, durable_task: str, work: Callable[[], Awaitable[None]]) -> bool:
        """Runs `work` unless another front holds that task, and returns whether `work` ran to its end.

        `work` is cancelled as soon as another front could take the task over. Another front may have just
        finished the task, so `work` must first check whether it still needs doing.
        """

    @property
    @abstractmethod
    def is_claimed(self) -> bool: ...

    @abstractmethod
    def claim(self) -> None:
        """The server must call this before it runs the stored endpoints and jobs. It may raise Conflict."""

    async def update(
        self, kind: str, name: str, form: type[T], edit: Callable[[T | None], T | None]
    ) -> T | None:
        """Replaces a record with the result of `edit`, which may run several times, each on the newest."""
        await self.refresh()
        while not await self.swap(kind, name, record := edit(self.get(kind, name, form))):
            pass
        return record

    async def add(self, kind: str, name: str, record: object) -> bool:
        """Returns False if the name is taken."""
        await self.refresh()
        while self.get(kind, name, type(record)) is None:
            if await self.swap(kind, name, record):
                return True
        return False

    async def remove(self, kind: str, name: str) -> None:
        while not await self.swap(kind, name, None):
            pass
