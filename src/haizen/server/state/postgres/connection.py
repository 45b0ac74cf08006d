"""A connection to the database. It has a thread of its own, and every call has a time-out."""

import asyncio
import contextlib
import os
import re
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self, TypeVar

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.rows import TupleRow

from haizen.core.errors import SetupError, one_line
from haizen.server.state.base import StateUnavailable

T = TypeVar("T")
Connection = psycopg.Connection[TupleRow]

# If a password holds an unescaped @, / or ?, libpq takes part of it for a host and shows that in errors.
_UNAMBIGUOUS_URL = re.compile(r"postgres(ql)?://([^@/?]*@)?[^@]*")
_DEFAULTS = {"application_name": "haizen", "connect_timeout": 3, "target_session_attrs": "read-write"}
_SESSION = """
    SET statement_timeout = '{0:g}s'; SET idle_in_transaction_session_timeout = '{0:g}s';
    SET default_transaction_isolation = 'read committed'
"""


class Database:
    """The database's address and credentials. `name` holds no secret, so messages may show it."""

    def __init__(self, url: str) -> None:
        given = None
        with contextlib.suppress(psycopg.Error, ValueError):  # libpq's message may quote the password.
            given = conninfo_to_dict(url) if _UNAMBIGUOUS_URL.fullmatch(url) else None
        if given is None:
            raise SetupError(
                "the state's URL must be like postgresql://USER:PASSWORD@HOST:PORT/DATABASE, with only "
                "libpq's parameters, and with any @ / ? & % or space in a value percent-encoded"
            )
        if password := os.environ.pop("PGPASSWORD", ""):  # It is removed so that no worker inherits it.
            given.setdefault("password", password)
        self._settings: dict[str, Any] = _DEFAULTS | given | {"client_encoding": "utf8"}
        place = ":".join(str(given[key]) for key in ("host", "port") if given.get(key)) or "this machine"
        self.name = f"the database {given.get('dbname', '')}".rstrip() + f" on {place}"

    def connect(self) -> Connection:
        return psycopg.connect(autocommit=True, **self._settings)


class Link:
    """Runs calls one at a time on a connection, which it opens on first use and after any failure."""

    def __init__(self, database: Database, seconds: float) -> None:
        self._database, self._seconds = database, seconds
        self._thread = ThreadPoolExecutor(1, "haizen-state")
        self._connection: Connection | None = None
        # A duplicate of the connection's socket, which another thread can shut down.
        self._socket: socket.socket | None = None
        self._is_closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._is_closed = True
        self._cut()
        self._thread.submit(self._disconnect)
        self._thread.shutdown(wait=False)

    async def call(self, work: Callable[[Connection], T]) -> T:
        """Runs `work` on the link's thread. After a failure or a cancel, its writes may have committed."""
        try:
            async with asyncio.timeout(self._seconds):
                return await asyncio.get_running_loop().run_in_executor(self._thread, self._run, work)
        except TimeoutError:
            self._cut()
            cause = f"it has not answered for {self._seconds:g} s"
        except (psycopg.Error, OSError) as error:
            brief = error.diag.message_primary if isinstance(error, psycopg.Error) else None
            cause = brief or one_line(error)
        raise StateUnavailable(f"cannot use {self._database.name}: {cause}")

    async def rows(self, statement: str, *values: object) -> list[TupleRow]:
        def work(connection: Connection) -> list[TupleRow]:
            cursor = connection.execute(statement, values, binary=True)
            return cursor.fetchall() if cursor.description else []

        return await self.call(work)

    def _run(self, work: Callable[[Connection], T]) -> T:
        try:
            return work(self._connection or self._connect())
        except (psycopg.Error, OSError):
            self._disconnect()
            raise

    def _connect(self) -> Connection:
        self._connection = connection = self._database.connect()
        self._socket = socket.socket(fileno=os.dup(connection.fileno()))
        if self._is_closed:
            raise ConnectionAbortedError
        connection.execute(_SESSION.format(self._seconds))
        return connection

    def _cut(self) -> None:
        """Shuts the socket down, which is the only way to wake a thread that waits for a silent database."""
        if own := self._socket:
            with contextlib.suppress(OSError):
                own.shutdown(socket.SHUT_RDWR)

    def _disconnect(self) -> None:
        for each in (self._connection, self._socket):
            if each:
                each.close()
        self._connection = self._socket = None
