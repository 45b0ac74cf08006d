"""What a server needs of the place where its records are kept: SQLite, or a database that fronts share."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeVar

from haizen.core.errors import Conflict, NotReady

T = TypeVar("T")


class StateUnavailable(NotReady):
    """Work that meets this has not failed: it is tried again, perhaps by another front."""

    code = "state_unavailable"


class SnapshotIsGone(Conflict):
    """A record would have named a kept model that the database no longer has."""


class State(ABC):
    """JSON records by kind and name. Reads never wait, and a record that was read must not be altered."""

    is_shared = False  # Whether other fronts write endpoints and jobs too.
    folder: Path  # On this machine.

    @abstractmethod
    def all(self, kind: str, form: type[T]) -> dict[str, T]:
        """In the order in which they were first written."""

    @abstractmethod
    def get(self, kind: str, name: str, form: type[T]) -> T | None: ...

    @abstractmethod
    def revision(self) -> object:
        """It differs after any process has written."""

    @abstractmethod
    async def swap(self, kind: str, name: str, record: object | None) -> bool:
        """Stores it durably, or with None deletes it, unless it has changed since this call began.

        So read and then swap with no `await` between, and after False do both again. After True, no other
        task has run since reads began to give the new record.
        """

    @abstractmethod
    async def refresh(self) -> None:
        """After this, reads give all that any front had acknowledged before it."""

    @abstractmethod
    def watch(self, kind: str, on_change: Callable[[str], None]) -> None:
        """It gets the name of each record that another front changes, as soon as reads give the change."""

    @abstractmethod
    async def alone(self, durable_task: str, work: Callable[[], Awaitable[None]]) -> bool:
        """Runs it unless another front has that duty, and returns whether it ran to its end.

        It is cancelled once another front could take the duty over. Another may just have finished it, so
        `work` must first read whether it is still to do.
        """

    @property
    @abstractmethod
    def is_claimed(self) -> bool: ...

    @abstractmethod
    def claim(self) -> None:
        """Before this server runs the stored endpoints and jobs."""

    async def update(
        self, kind: str, name: str, form: type[T], edit: Callable[[T | None], T | None]
    ) -> T | None:
        """`edit` may run several times, each on the newest record."""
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
