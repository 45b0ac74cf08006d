"""The state database: JSON records by kind and name, in SQLite. See docs/deploy/endpoints.md.

Every later release must read what this one writes: give a record's new fields defaults, and add a
migration for anything else.
"""

import contextlib
import errno
import os
import sqlite3
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import TypeVar

import msgspec

from haizen.core.errors import Conflict, SetupError, StorageFull
from haizen.host.files import claim_folder, home_folder, lock_for, make_private_folder, new_file
from haizen.server.state import keys
from haizen.server.state.base import State

T = TypeVar("T")

# Step N takes a database from format N to N + 1, in one transaction.
MIGRATIONS: list[tuple[str, ...]] = [
    ("CREATE TABLE records (kind TEXT, name TEXT, body TEXT NOT NULL, PRIMARY KEY (kind, name))",),
]
_BUSY_SECONDS = 5
MOVED = "moved"  # This file, beside the database, names the shared database that the state was imported into.


class Store(State):
    """This machine's state. A write is on the disk when it returns, and the first write creates the file.

    Only a database that is certainly absent reads as empty, since a server with no keys is open to all.
    """

    def __init__(self) -> None:
        self.folder = home_folder() / "state"
        self.path = self.folder / "state.db"
        self._connection: sqlite3.Connection | None = None
        self._inode = 0  # The inode of the file that the connection has open.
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
            self._inode = (self._status() or self._create()).st_ino
            connection = sqlite3.connect(self.path, _BUSY_SECONDS, isolation_level=None)
            try:
                self._check(connection)
                self._migrate(connection)
                # Readers never wait for a writer, which matters since requests check keys.
                connection.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL")
            except BaseException:
                connection.close()
                raise
            self._connection = connection
        return self._connection

    def make_folder(self) -> None:
        make_private_folder("state")

    def _status(self) -> os.stat_result | None:
        """Returns the file's status, or None if there is no database. Raises OSError if that is unknown."""
        try:
            status = self.path.stat()
        except FileNotFoundError:
            for path in (self.path, *self.path.parents):
                # The link's target may be on a disk that is not mounted yet.
                if path.is_symlink() and not path.exists():
                    raise OSError(errno.ENOENT, f"the link {path} leads nowhere") from None
            return None
        if not status.st_size:
            raise self._damaged("is empty")
        return status

    def _create(self) -> os.stat_result:
        """Creates the database atomically, so that an empty file always means damage."""
        with lock_for(self.path):
            if not self._status():
                # SQLite would apply a deleted database's log files to the new one.
                for suffix in ("-wal", "-shm"):
                    Path(f"{self.path}{suffix}").unlink(missing_ok=True)
                with (
                    new_file(self.path) as partial,
                    contextlib.closing(sqlite3.connect(partial, isolation_level=None)) as connection,
                ):
                    self._migrate(connection)
                    connection.execute("PRAGMA journal_mode = WAL")
        return self.path.stat()

    def _check(self, connection: sqlite3.Connection) -> None:
        if not connection.execute("PRAGMA user_version").fetchone()[0]:
            raise self._damaged("holds no state")
        if connection.execute("PRAGMA integrity_check(1)").fetchone() != ("ok",):
            raise self._damaged("is damaged")

    def _damaged(self, how: str) -> SetupError:
        return SetupError(
            f"{self.path} {how}, so its keys and endpoints are unknown; "
            "restore it from a backup, or delete it to start with none"
        )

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
        return self._connection is not None or self._status() is not None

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
        """Always succeeds. It never yields to another task, so the record cannot have changed."""
        self.delete(kind, name) if record is None else self.put(kind, name, record)
        return True

    async def refresh(self) -> None:
        """Does nothing, because each read goes to the file."""

    def watch(self, kind: str, on_change: Callable[[str], None]) -> None:
        """Does nothing, because no other front shares this state."""

    async def alone(self, durable_task: str, work: Callable[[], Awaitable[None]]) -> bool:
        await work()
        return True

    def put(self, kind: str, name: str, record: object) -> None:
        self._write(
            "INSERT INTO records VALUES (?, ?, ?) "
            "ON CONFLICT (kind, name) DO UPDATE SET body = excluded.body",
            (kind, name, msgspec.json.encode(record).decode()),
        )
        # Without a checkpoint, a backup that left out the write-ahead log would have no keys.
        if kind == keys.KIND:
            with contextlib.suppress(sqlite3.Error):
                self._open().execute("PRAGMA wal_checkpoint")

    def delete(self, kind: str, name: str) -> None:
        self._write("DELETE FROM records WHERE kind = ? AND name = ?", (kind, name))

    def _write(self, statement: str, values: tuple[str, ...]) -> None:
        with self.explained("write"):
            self._open().execute(statement, values)
        self._own_writes += 1

    def revision(self) -> object:
        with self.explained("read"):
            if self._connection and (status := self._status()) and status.st_ino != self._inode:
                raise SetupError(f"{self.path} was replaced while this server ran; start the server again")
            others = self._open().execute("PRAGMA data_version").fetchone() if self._exists else None
            return others, self._own_writes

    @property
    def is_claimed(self) -> bool:
        return self._claim is not None

    def claim(self) -> None:
        """Locks the state, so that only one server runs its endpoints and jobs. Any server may read keys."""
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
