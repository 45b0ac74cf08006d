"""The state database: JSON records by kind and name, in SQLite. docs/endpoints.md describes the format.

Every later release must read what this one writes: give a record's new fields defaults, and add a
migration for anything else.
"""

import contextlib
import errno
import importlib.util
import os
import sqlite3
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import TypeVar

import msgspec

from haizen.core.errors import Conflict, MissingExtra, SetupError, StorageFull
from haizen.host.files import claim_folder, home_folder
from haizen.serving.state import State

T = TypeVar("T")

# Step N takes a database from format N to N + 1, in one transaction.
MIGRATIONS: list[tuple[str, ...]] = [
    ("CREATE TABLE records (kind TEXT, name TEXT, body TEXT NOT NULL, PRIMARY KEY (kind, name))",),
]
_BUSY_SECONDS = 5
MOVED = "moved"  # A file beside the database, which names the shared one that it was imported into.


@contextlib.asynccontextmanager
async def opened_state(url: str | None) -> AsyncIterator[State]:
    """The shared one at that URL, or else this machine's."""
    if url is None:
        yield Store()
        return
    if not importlib.util.find_spec("psycopg"):
        raise MissingExtra("a shared state", "postgres")
    from haizen.serving.shared.store import connected

    async with connected(url) as store:
        yield store


class Store(State):
    """A write is on the disk when it returns. Nothing is created until the first one."""

    def __init__(self) -> None:
        self.folder = home_folder() / "state"
        self.path = self.folder / "state.db"
        self._connection: sqlite3.Connection | None = None
        self._claim: int | None = None
        self._own_writes = 0

    @contextlib.contextmanager
    def explained(self, doing: str) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError, msgspec.DecodeError) as error:
            code = getattr(error, "sqlite_errorcode", None)
            is_full = code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_SHMSIZE)
            if is_full or getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
                raise StorageFull(f"the disk that holds {self.folder} is full; nothing was changed") from None
            cause = getattr(error, "strerror", None) or error
            raise SetupError(f"cannot {doing} {self.path}: {cause}") from None

    def _open(self) -> sqlite3.Connection:
        if self._connection is None:
            self.make_folder()
            connection = sqlite3.connect(self.path, _BUSY_SECONDS, isolation_level=None)
            try:
                self._migrate(connection)
                # Readers never wait for a writer, which matters since requests check keys.
                connection.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL")
            except BaseException:
                connection.close()
                raise
            self._connection = connection
        return self._connection

    def make_folder(self) -> None:
        self.folder.mkdir(0o700, parents=True, exist_ok=True)

    def _migrate(self, connection: sqlite3.Connection) -> None:
        def found() -> int:
            return int(connection.execute("PRAGMA user_version").fetchone()[0])

        if found() > len(MIGRATIONS):
            raise SetupError(
                f"{self.path} has state format {found()}; this haizen reads up to {len(MIGRATIONS)}. "
                "Upgrade it"
            )
        while found() < len(MIGRATIONS):
            with connection:
                connection.execute("BEGIN IMMEDIATE")
                if (number := found()) < len(MIGRATIONS):  # Another process may have been first.
                    for statement in (*MIGRATIONS[number], f"PRAGMA user_version = {number + 1}"):
                        connection.execute(statement)

    @property
    def _exists(self) -> bool:
        return self._connection is not None or os.path.exists(self.path)  # noqa: PTH110 (it never raises)

    def all(self, kind: str, form: type[T]) -> dict[str, T]:
        with self.explained("read"):
            query = "SELECT name, body FROM records WHERE kind = ? ORDER BY rowid"
            rows = self._open().execute(query, (kind,)) if self._exists else ()
            return {name: msgspec.json.decode(body, type=form) for name, body in rows}

    def get(self, kind: str, name: str, form: type[T]) -> T | None:
        with self.explained("read"):
            query = "SELECT body FROM records WHERE kind = ? AND name = ?"
            row = self._open().execute(query, (kind, name)).fetchone() if self._exists else None
            return msgspec.json.decode(row[0], type=form) if row else None

    def rows(self) -> list[tuple[str, str, str]]:
        """Every record's kind, name and JSON."""
        with self.explained("read"):
            return self._open().execute("SELECT kind, name, body FROM records ORDER BY rowid").fetchall()

    async def swap(self, kind: str, name: str, record: object | None) -> bool:
        """It never yields to another task, so nothing can have changed."""
        self.delete(kind, name) if record is None else self.put(kind, name, record)
        return True

    async def refresh(self) -> None:
        """Each read goes to the file."""

    def watch(self, kind: str, on_change: Callable[[str], None]) -> None:
        """There is no other front."""

    async def alone(self, duty: str, work: Callable[[], Awaitable[None]]) -> bool:
        await work()
        return True

    def put(self, kind: str, name: str, record: object) -> None:
        self._write(
            "INSERT INTO records VALUES (?, ?, ?) "
            "ON CONFLICT (kind, name) DO UPDATE SET body = excluded.body",
            (kind, name, msgspec.json.encode(record).decode()),
        )

    def delete(self, kind: str, name: str) -> None:
        self._write("DELETE FROM records WHERE kind = ? AND name = ?", (kind, name))

    def _write(self, statement: str, values: tuple[str, ...]) -> None:
        with self.explained("write"):
            self._open().execute(statement, values)
        self._own_writes += 1

    def revision(self) -> object:
        with self.explained("read"):
            others = self._open().execute("PRAGMA data_version").fetchone() if self._exists else None
            return others, self._own_writes

    @property
    def is_claimed(self) -> bool:
        return self._claim is not None

    def claim(self) -> None:
        """One server at a time runs the stored endpoints and jobs. Keys are for all."""
        if self.is_claimed:
            return
        with self.explained("lock"):
            self.make_folder()
            self._claim = claim_folder(self.folder)
        if not self.is_claimed:
            raise Conflict(
                f"another server is running the endpoints in {self.folder}; give this one its own HAIZEN_HOME"
            )

    @contextlib.contextmanager
    def claimed_for_a_while(self) -> Iterator[None]:
        self.claim()
        try:
            yield
        finally:
            assert self._claim is not None
            os.close(self._claim)
            self._claim = None
