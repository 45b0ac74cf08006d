"""The shared records. Each front reads them from its own memory, so only a change waits for the database."""

import asyncio
import contextlib
import functools
import secrets
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import msgspec

from haizen.core.errors import HaizenError, SetupError, one_line
from haizen.host.files import home_folder
from haizen.host.log import log
from haizen.server.state.base import SnapshotIsGone, State, StateUnavailable
from haizen.server.state.postgres import tables
from haizen.server.state.postgres.connection import Connection, Database, Link
from haizen.server.state.postgres.leases import under_a_lease
from haizen.server.state.records import snapshots_of

T = TypeVar("T")

POLL_SECONDS = 0.5  # A notification usually comes first. Polling also detects an outage.
_ANSWER_SECONDS = 5
_MIGRATION_SECONDS = 60
_NOTICE_SECONDS = 2
_ROWS = """
    SELECT kind, name, stamp, CASE WHEN stamp NOT IN (SELECT unnest(%s::bigint[])) THEN body END
    FROM haizen_records ORDER BY place
"""
SWAP = "SELECT haizen_swap(%s::integer, %s, %s, %s::bigint, %s::bigint, %s, %s::text[])"


def new_stamp() -> int:
    return secrets.randbits(63)


@dataclass
class _Row:
    stamp: int
    body: str
    decoded: dict[type, Any] = field(default_factory=dict)


@contextlib.asynccontextmanager
async def connected(url: str) -> AsyncIterator["SharedStore"]:
    """Opens the shared state. It fails if the database cannot be read, since the front would know no key."""
    database = Database(url)
    with Link(database, _MIGRATION_SECONDS) as link:
        await link.call(functools.partial(tables.migrate, database))
    with Link(database, _ANSWER_SECONDS) as link, Link(database, _ANSWER_SECONDS) as listening:
        store = SharedStore(database, link)
        await store.refresh()
        tasks = [asyncio.create_task(each) for each in (store.keep_up(), store.listen(listening))]
        try:
            yield store
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)


class SharedStore(State):
    is_shared = True

    def __init__(self, database: Database, link: Link) -> None:
        self.database, self._link = database, link
        self.folder = home_folder() / "state"
        self._rows: dict[str, dict[str, _Row]] = {}  # The rows by kind and name.
        self._watchers: defaultdict[str, list[Callable[[str], None]]] = defaultdict(list)
        # Queries run one at a time, so that an older read never overwrites what this front has written.
        self._turn = asyncio.Lock()
        self._has_news = asyncio.Event()
        self._identity: object = None
        self._stamp: int | None = None
        self._revision = 0
        self._is_claimed = False
        self.outage = ""  # Why the database cannot be used now, or empty if it can.

    def all(self, kind: str, form: type[T]) -> dict[str, T]:
        return {name: self._decoded(row, form) for name, row in self._rows.get(kind, {}).items()}

    def get(self, kind: str, name: str, form: type[T]) -> T | None:
        row = self._rows.get(kind, {}).get(name)
        return self._decoded(row, form) if row else None

    def _decoded(self, row: _Row, form: type[T]) -> T:
        if form not in row.decoded:
            try:
                row.decoded[form] = msgspec.json.decode(row.body, type=form)
            except msgspec.DecodeError as error:
                raise SetupError(f"cannot read a record in {self.database.name}: {error}") from None
        decoded: T = row.decoded[form]
        return decoded

    def revision(self) -> object:
        return self._revision

    def watch(self, kind: str, on_change: Callable[[str], None]) -> None:
        self._watchers[kind].append(on_change)

    @property
    def is_claimed(self) -> bool:
        return self._is_claimed

    def claim(self) -> None:
        self._is_claimed = True

    async def swap(self, kind: str, name: str, record: object | None) -> bool:
        body, stamp, before = None, new_stamp(), self._rows.get(kind, {}).get(name)
        if record is not None:
            # This raises for a record that cannot be decoded, which must not be overwritten.
            self.get(kind, name, type(record))
            body = msgspec.json.encode(record).decode()
        values = (
            len(tables.MIGRATIONS),
            kind,
            name,
            before and before.stamp,
            stamp,
            body,
            snapshots_of(record),
        )
        async with self._in_turn("; the change may have been stored, or not"):
            ((outcome,),) = await self._link.rows(SWAP, *values)
        if outcome == "no copy":
            raise SnapshotIsGone(f"a model of {name} was deleted meanwhile; try again")
        if outcome == "stale":
            self._stamp = None
            await self.refresh()
            return False
        if body is None:
            self._rows.get(kind, {}).pop(name, None)
        else:
            self._rows.setdefault(kind, {})[name] = _Row(stamp, body)
        self._revision += 1
        return True

    async def refresh(self) -> None:
        async with self._in_turn("; nothing was changed"):
            await self._read()

    async def alone(self, durable_task: str, work: Callable[[], Awaitable[None]]) -> bool:
        async def query(statement: str, *values: object) -> list[tuple[Any, ...]]:
            async with self._in_turn(""):
                return await self._link.rows(statement, *values)

        async def with_the_newest_records() -> None:
            await self.refresh()
            await work()

        return await under_a_lease(query, durable_task, with_the_newest_records)

    @contextlib.asynccontextmanager
    async def _in_turn(self, on_failure: str) -> AsyncIterator[None]:
        """Takes the lock for a query. During an outage it refuses at once, and only `keep_up` retries."""
        self._check_it_is_there()
        async with self._turn:
            self._check_it_is_there()
            try:
                yield
            except (StateUnavailable, SetupError) as error:
                self._note(error)
                raise StateUnavailable(f"{error}{on_failure}") from None

    def _check_it_is_there(self) -> None:
        if self.outage:
            raise StateUnavailable(f"{self.outage}; nothing was changed")

    def _note(self, error: HaizenError) -> None:
        if self._is_claimed and not self.outage:
            log.warning(f"{error}; this front goes on with the endpoints and keys that it knows")
        self.outage = str(error)

    async def _read(self) -> None:
        found = await self._link.rows("SELECT format, identity, stamp FROM haizen_state")
        # Following an emptied or replaced database would drop every key, and so open the server.
        if not found or self._identity not in (None, found[0][1]):
            raise SetupError(f"{self.database.name} has lost its state; restore it, or restart this front")
        number, identity, stamp = found[0]
        tables.check_format(self.database, number)
        self._identity = identity
        if stamp != self._stamp:
            known = {row.stamp: row for rows in self._rows.values() for row in rows.values()}
            rows: dict[str, dict[str, _Row]] = {}
            for kind, name, its_stamp, body in await self._link.rows(_ROWS, list(known)):
                rows.setdefault(kind, {})[name] = known.get(its_stamp) or _Row(its_stamp, body)
            self._stamp = stamp
            self._take(rows)

    def _take(self, rows: dict[str, dict[str, _Row]]) -> None:
        before, self._rows = self._rows, rows
        self._revision += 1
        for kind, watchers in self._watchers.items():
            old, new = before.get(kind, {}), rows.get(kind, {})
            for name in [name for name in old | new if old.get(name) is not new.get(name)]:
                for on_change in watchers:
                    try:
                        on_change(name)
                    except Exception as error:
                        # One bad record must not keep this front from following the others.
                        log.warning(f"{name}: {one_line(error)}")

    async def keep_up(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(POLL_SECONDS):
                    await self._has_news.wait()
            self._has_news.clear()
            async with self._turn:
                try:
                    await self._read()
                except HaizenError as error:
                    self._note(error)
                    continue
                if self.outage and self._is_claimed:
                    log.info(f"{self.database.name} answers again, and this front has caught up")
                self.outage = ""

    async def listen(self, link: Link) -> None:
        def wait_for_a_notice(connection: Connection) -> bool:
            connection.execute("LISTEN haizen_state")
            return bool([*connection.notifies(timeout=_NOTICE_SECONDS, stop_after=1)])

        while True:
            try:
                if await link.call(wait_for_a_notice):
                    self._has_news.set()
            except StateUnavailable:
                await asyncio.sleep(POLL_SECONDS)
