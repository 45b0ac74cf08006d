"""Snapshots in the shared database. Each front also has on its disk the snapshots that it has run."""

import asyncio
import time

from haizen.artifacts.snapshots.store import SnapshotStore
from haizen.core.errors import SetupError
from haizen.host.log import LogThrottle
from haizen.server.models.artifact_store import ArtifactStore
from haizen.server.models.snapshots import folder_of_its_own
from haizen.server.scheduler.server import Server
from haizen.server.state.base import StateUnavailable
from haizen.server.state.postgres import transfer
from haizen.server.state.postgres.connection import Link
from haizen.server.state.postgres.store import SharedStore

_LOOK_SECONDS = 1
_SWEEP_SECONDS = 600  # A front sweeps at least this often, which renews its holds on snapshots.
_DELETION_SECONDS = 300


class SharedArtifactStore(ArtifactStore):
    def __init__(self, server: Server, store: SharedStore) -> None:
        super().__init__(server, store)
        self.folder, self._shared = folder_of_its_own("state", "fronts"), store
        # The database keeps these snapshots until a sweep, even if no record names them.
        self._uploaded: set[str] = set()
        self._fetching: dict[str, asyncio.Event] = {}
        self.holders.append(lambda: self._fetching)

    async def _share(self, id_: str) -> None:
        self._uploaded.add(id_)
        try:
            await transfer.upload(self._shared.database, self.folder / id_)
        except OSError as error:
            raise SetupError(f"cannot pack a copy in {self.folder}: {error.strerror}") from None

    async def _fetch(self, id_: str) -> None:
        while other := self._fetching.get(id_):
            await other.wait()
        if (store := SnapshotStore(self.folder)).has(id_):
            return
        self._fetching[id_] = asyncio.Event()
        try:
            await transfer.download(self._shared.database, store, id_)
        except OSError as error:
            raise SetupError(f"cannot put its copy in {self.folder}: {error.strerror}") from None
        finally:
            self._fetching.pop(id_).set()
            self.release()

    async def keep_swept(self) -> None:
        """Deletes unused snapshots whenever the set that this front needs changes. Every front does this."""
        swept, due, log_throttle = set[str](), 0.0, LogThrottle()
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            needed = self.needed()
            is_due = needed != swept or not self._uploaded <= needed or time.monotonic() > due
            if not is_due or self._shared.outage:
                continue
            self.release()
            try:
                await self._sweep(needed)
            except StateUnavailable as error:
                log_throttle.warn(f"copies of models that are no longer needed stay for now: {error}")
            else:
                swept, due = needed, time.monotonic() + _SWEEP_SECONDS

    async def _sweep(self, needed: set[str]) -> None:
        held, let_go = [*self._uploaded & needed], [*self._uploaded - needed]
        with Link(self._shared.database, _DELETION_SECONDS) as link:
            await link.rows(
                "SELECT haizen_sweep(%s::text[], %s, %s::text[])", held, transfer.HELD_FOR, let_go
            )
            # The chunks go in a separate statement, since deleting them may be slow and the sweep blocks
            # every change.
            await link.rows("DELETE FROM haizen_chunks WHERE copy NOT IN (SELECT id FROM haizen_copies)")
        self._uploaded.difference_update(let_go)
