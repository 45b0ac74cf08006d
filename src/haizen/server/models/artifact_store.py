"""The snapshots that stored endpoints and jobs run from, which outlive the server."""

import asyncio
import contextlib
import errno
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from haizen.core.errors import SetupError, StorageFull
from haizen.core.model_spec import CompileOrder, ModelSpec
from haizen.host import child
from haizen.host.files import sync_tree
from haizen.host.progress import Progress, report
from haizen.host.threads import finish_in_a_thread
from haizen.server.models.fingerprint import fingerprint
from haizen.server.models.snapshots import Snapshots
from haizen.server.scheduler.server import Server
from haizen.server.state.base import State
from haizen.server.state.records import Snapshot, SnapshotPaths


class ArtifactStore(Snapshots):
    def __init__(self, server: Server, store: State) -> None:
        super().__init__(server)
        self.folder, self._store = store.folder / "models", store
        self._copying = asyncio.Lock()

    async def keep(self, name: str, spec: ModelSpec) -> Snapshot:
        """Works like `take`, but the snapshot is durable, so a stored record may name it."""
        order, id_ = spec.order(name), secrets.token_hex(8)
        self._unclaimed.add(id_)
        try:
            with self._explaining_a_full_disk():
                async with self._server.compile_lock:
                    report(Progress("reading"))
                    mark = await self.fingerprint(name, spec)
                    order = replace(order, output=str(self.folder / id_))
                    copy = await child.call_async("write-private-snapshot", order, SnapshotPaths, spec.env)
                await self._share(id_)
        except BaseException:
            self.release([id_])
            raise
        return Snapshot(id_, spec, copy, mark)

    async def make_durable(self, model: Snapshot) -> None:
        """Makes a held snapshot durable, so that a stored record may name it. It is safe to repeat."""
        if not self.is_temporary(model):
            return
        async with self._copying:
            with self._explaining_a_full_disk():
                if not (self.folder / model.id).is_dir():
                    await finish_in_a_thread(_link_tree, self._temporary_folder / model.id, self.folder)
                await self._share(model.id)

    @contextlib.contextmanager
    def _explaining_a_full_disk(self) -> Iterator[None]:
        try:
            yield
        except (SetupError, OSError) as error:
            if os.strerror(errno.ENOSPC) in str(error):
                raise StorageFull(f"the disk that holds {self.folder} is full; nothing was changed") from None
            if isinstance(error, OSError):
                raise SetupError(f"cannot keep a copy in {self.folder}: {child.explain(error)}") from None
            raise

    async def fingerprint(self, name: str, spec: ModelSpec) -> str:
        return await asyncio.to_thread(fingerprint, spec.order(name), True, self._store.is_shared)

    async def order_of(self, name: str, model: Snapshot) -> CompileOrder:
        if self.is_temporary(model):
            return await super().order_of(name, model)
        order = model.order(name, self.folder)
        await self._fetch(model.id)
        return order

    async def _share(self, id_: str) -> None:
        """Puts a snapshot where other fronts can get it. Only a store that fronts share overrides this."""

    async def _fetch(self, id_: str) -> None:
        """Brings a snapshot's files into `folder`. Only a store that fronts share overrides this."""

    def release(self, ids: Iterable[str] = ()) -> None:
        """Also drops the durable snapshots that nothing holds, including any that a killed server left."""
        super().release(ids)
        if self._store.is_claimed:  # Otherwise the folder belongs to another server.
            self._drop_from(self.folder)


def _link_tree(snapshot: Path, store: Path) -> None:
    """Links or copies a snapshot into the store. The original stays, because workers are running from it."""

    def link(file: str, target: str) -> None:
        try:
            os.link(file, target)
        except OSError:  # The cache may be on another disk.
            shutil.copy2(file, target)

    shutil.rmtree(partial := store / f"{snapshot.name}.partial", ignore_errors=True)
    try:
        shutil.copytree(snapshot, partial, True, shutil.ignore_patterns("__pycache__"), link)
        sync_tree(partial.rename(store / snapshot.name))
    except OSError:
        for each in (partial, store / snapshot.name):
            shutil.rmtree(each, ignore_errors=True)
        raise
