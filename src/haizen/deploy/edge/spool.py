"""Messages that the broker has not acknowledged, in SQLite. docs/deploy/edge.md describes the format.

Every later release must read what this one writes: raise FORMAT, with a migration, for any change that an
earlier release could not work with.
"""

import contextlib
import json
import sqlite3
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from haizen.core.errors import SetupError, TooLarge
from haizen.host.log import log

FORMAT = 1
_SCHEMA = f"""
BEGIN;
CREATE TABLE messages (
    id INTEGER PRIMARY KEY, topic TEXT NOT NULL, payload BLOB NOT NULL, size INTEGER NOT NULL
);
CREATE TABLE counts (name TEXT PRIMARY KEY, value INTEGER NOT NULL);
INSERT INTO counts VALUES ('dropped', 0);
PRAGMA user_version = {FORMAT};
COMMIT;
"""
# An older haizen that does not know this table still runs the trigger, so no row outlives its message.
_PROPERTIES = """
BEGIN;
CREATE TABLE IF NOT EXISTS properties (id INTEGER PRIMARY KEY, pairs TEXT NOT NULL);
CREATE TRIGGER IF NOT EXISTS with_its_message AFTER DELETE ON messages
BEGIN DELETE FROM properties WHERE id = old.id; END;
COMMIT;
"""
_ROW_BYTES = 32
_JOURNAL_PAGES = 256


class Message(NamedTuple):
    id: int
    topic: str
    payload: bytes
    user_properties: Sequence[tuple[str, str]]


def _size_of(topic: str, payload: bytes) -> int:
    return len(topic.encode()) + len(payload) + _ROW_BYTES


class Spool:
    """A durable queue. A message survives a crash once `add` returns, and a power loss once `sync` does."""

    def __init__(self, path: Path, limit: int) -> None:
        self._path, self._limit = path, limit
        try:
            try:
                self._open()
            except sqlite3.DatabaseError as error:
                if error.sqlite_errorcode not in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                    raise
                self._set_aside()
                self._open()
        except sqlite3.Error as error:
            raise SetupError(f"cannot open the spool {path}: {error}") from None

    def _open(self) -> None:
        self._database = database = sqlite3.connect(self._path, isolation_level=None)
        (found,) = database.execute("PRAGMA user_version").fetchone()
        if found > FORMAT:
            raise SetupError(
                f"{self._path} has spool format {found}; this haizen reads up to {FORMAT}. Upgrade it"
            )
        database.executescript(
            f"PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; "
            f"PRAGMA wal_autocheckpoint = {_JOURNAL_PAGES}"
        )
        if not found:
            database.executescript(_SCHEMA)
        database.executescript(_PROPERTIES)
        self._count()

    def _count(self) -> None:
        totals = "SELECT count(*), total(size), coalesce(max(id), 0) FROM messages"
        self.waiting, self._bytes, newest = self._database.execute(totals).fetchone()
        self._newest: int = max(newest, getattr(self, "_newest", 0))
        (self.dropped,) = self._database.execute("SELECT value FROM counts WHERE name = 'dropped'").fetchone()

    def _set_aside(self) -> None:
        """Renames a corrupt spool, so that an unattended device keeps working and the file can be rescued."""
        self._database.close()
        aside = f"{self._path}.corrupt-{int(time.time())}"
        for suffix in ("", "-wal"):
            if (part := Path(f"{self._path}{suffix}")).exists():
                part.rename(aside + suffix)
        log.warning(f"the spool is corrupt; it is kept as {aside}, and a new one is started")

    def has_room(self, topic: str, payload: bytes) -> bool:
        return bool(self._bytes + _size_of(topic, payload) <= self._limit)

    def add(self, topic: str, payload: bytes, user_properties: Sequence[tuple[str, str]] = ()) -> None:
        """Stores a message, dropping the oldest to make room. Raises sqlite3.Error if the disk fails."""
        pairs = json.dumps(user_properties) if user_properties else ""
        size = _size_of(topic, payload) + len(pairs)
        if size > self._limit:
            raise TooLarge(
                f"the message has {len(payload):,} bytes, which is more than the spool holds (spool_mb)"
            )
        try:
            with self._database:
                self._database.execute("BEGIN")
                while self.waiting and self._bytes + size > self._limit:
                    self._drop(self._database.execute("SELECT min(id) FROM messages").fetchone()[0])
                row = (self._newest + 1, topic, payload, size)
                self._database.execute("INSERT INTO messages VALUES (?, ?, ?, ?)", row)
                if pairs:
                    self._database.execute("INSERT INTO properties VALUES (?, ?)", (row[0], pairs))
        except sqlite3.Error:
            self._count()
            raise
        self._newest, self.waiting, self._bytes = self._newest + 1, self.waiting + 1, self._bytes + size

    @property
    def newest(self) -> int:
        return self._newest

    def after(
        self, id_: int, is_wanted: Callable[[int, str], bool] = lambda id_, topic: True
    ) -> Message | None:
        """Returns the first message after `id_` for which `is_wanted(id, topic)` is true."""
        if id_ >= self._newest:
            return None
        query = "SELECT id, topic FROM messages WHERE id > ? ORDER BY id"
        with contextlib.closing(self._database.execute(query, (id_,))) as rows:
            found = next((row for row in rows if is_wanted(*row)), None)
        if found is None:
            return None
        query = "SELECT payload, pairs FROM messages LEFT JOIN properties USING (id) WHERE id = ?"
        payload, pairs = self._database.execute(query, found[:1]).fetchone()
        return Message(found[0], found[1], payload, list(map(tuple, json.loads(pairs))) if pairs else ())

    def remove(self, id_: int) -> None:
        for (size,) in self._database.execute("SELECT size FROM messages WHERE id = ?", (id_,)).fetchall():
            self._database.execute("DELETE FROM messages WHERE id = ?", (id_,))
            self.waiting, self._bytes = self.waiting - 1, self._bytes - size

    def _drop(self, id_: int) -> None:
        self.remove(id_)
        self._database.execute("UPDATE counts SET value = value + 1 WHERE name = 'dropped'")
        self.dropped += 1

    def sync(self) -> None:
        self._database.execute("PRAGMA wal_checkpoint")

    def close(self) -> None:
        self._database.close()
