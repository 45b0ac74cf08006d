"""The copies of models that endpoints and jobs run from."""

import asyncio
import errno
import os
import secrets
from collections.abc import Callable, Iterable
from dataclasses import replace

from haizen.artifacts.snapshots.store import SnapshotStore, delete_snapshots
from haizen.core.errors import SetupError, StorageFull
from haizen.core.model_spec import ModelSpec
from haizen.host import child
from haizen.server.models.declared import fingerprint
from haizen.server.models.loader import Models
from haizen.server.state.base import State
from haizen.server.state.records import Snapshot, SnapshotPaths


class ArtifactStore:
    def __init__(self, store: State, models: Models) -> None:
        self.folder, self._models = store.folder / "models", models
        self.is_shared = store.is_shared
        # Each gives the ids that it still needs.
        self.holders: list[Callable[[], Iterable[str]]] = [lambda: self.unclaimed]
        self.unclaimed: set[str] = set()  # Those that no record names yet.

    async def keep(self, name: str, spec: ModelSpec) -> Snapshot:
        """It stays until `release`, and from then on for as long as a holder names it."""
        order, id_ = spec.order(name), secrets.token_hex(8)
        self.unclaimed.add(id_)
        try:
            mark = await self.fingerprint(name, spec)
            async with self._models.compile_lock:  # Compiling times each build.
                order = replace(order, output=str(self.folder / id_))
                copy = await child.call_async(self._models.copier, order, SnapshotPaths, spec.env)
            await self._hand_on(id_)
        except BaseException as error:
            self.release([id_])
            if isinstance(error, SetupError) and os.strerror(errno.ENOSPC) in str(error):
                raise StorageFull(f"the disk that holds {self.folder} is full; nothing was changed") from None
            raise
        return Snapshot(id_, spec, copy, mark)

    async def fingerprint(self, name: str, spec: ModelSpec) -> str:
        return await asyncio.to_thread(fingerprint, spec.order(name), True, self.is_shared)

    async def _hand_on(self, id_: str) -> None:
        """Puts a new copy where other fronts can get it. Here there is none."""

    async def fetch(self, model: Snapshot) -> None:
        """After this, its files are in `folder`. Here they never left."""

    def needed(self) -> set[str]:
        return {each for holder in self.holders for each in holder()}

    def release(self, ids: Iterable[str] = ()) -> None:
        """Also removes what a killed server left behind."""
        self.unclaimed -= set(ids)
        if unneeded := SnapshotStore(self.folder).set_aside(self.needed()):
            asyncio.get_running_loop().run_in_executor(None, delete_snapshots, unneeded)
