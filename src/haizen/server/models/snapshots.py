"""Take the snapshots that versions run from, start them, and drop those that nothing needs.

The snapshots here are temporary: they end with the process. `ArtifactStore` adds those that outlive it.
"""

import asyncio
import contextlib
import dataclasses
import functools
import itertools
import os
import secrets
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from haizen.artifacts.changes import fingerprint_of
from haizen.artifacts.kinds import MODEL, PIPELINE, is_fetched, kind_for
from haizen.artifacts.relative import file_in
from haizen.artifacts.snapshots.manifest import snapshot_around
from haizen.artifacts.snapshots.store import SnapshotStore, delete_snapshots, files_written_in
from haizen.artifacts.snapshots.take import snapshot_files
from haizen.core.errors import SetupError
from haizen.core.model_spec import CompileOrder, ModelSpec
from haizen.core.predictor import Launch
from haizen.core.redaction import shown_source
from haizen.core.settings import Scaling
from haizen.host import child
from haizen.host.files import claim_folder, home_folder, private_folder
from haizen.host.log import EndpointLog
from haizen.host.progress import Progress, report
from haizen.server.scheduler.deployment import Deployment
from haizen.server.scheduler.server import Server, with_its_settings
from haizen.server.state.records import Snapshot, SnapshotPaths

Start = Callable[[Server, CompileOrder, Deployment, Scaling | None], Awaitable[None]]
_Taken: Any = tuple[SnapshotPaths, Launch | None]
_LOOK_FOR_WRITES_SECONDS = 60


def folder_of_its_own(*parts: str) -> Path:
    """Locks and returns a numbered folder that no other server in the same home is using.

    The lock ends with the process, so a later server reuses the folder.
    """
    folders = (private_folder(*parts, str(number)) for number in itertools.count(1))
    return next(each for each in folders if claim_folder(each) is not None)


def _left_by_killed_servers() -> list[Path]:
    left = []
    for folder in home_folder().glob("cache/snapshots/*"):
        with contextlib.suppress(OSError):
            if (claim := claim_folder(folder)) is not None:
                left += SnapshotStore(folder).set_aside(())
                os.close(claim)
    return left


class Snapshots:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._unclaimed: set[str] = set()
        # Each holder returns the ids of the snapshots that it still needs.
        self.holders: list[Callable[[], Iterable[str]]] = [lambda: self._unclaimed]
        self._temporary: set[str] = set()
        # A snapshot's first start reuses what was prepared while the snapshot was taken.
        self._first_starts: dict[str, Start] = {}
        self._watched: set[Path] = set()
        _delete_later(_left_by_killed_servers())

    @functools.cached_property
    def _temporary_folder(self) -> Path:
        try:  # In the cache, large files can be shared with other snapshots.
            folder = folder_of_its_own("cache", "snapshots")
        except SetupError:
            folder = None
        # Python code needs no cache, so a container may have a home that is read-only.
        if not folder or not os.access(folder, os.W_OK):
            (folder := self._server.scratch.path_for("snapshots")).mkdir(exist_ok=True)
        _delete_later(SnapshotStore(folder).set_aside(()))
        self._server.at_stop.push_async_callback(
            lambda: asyncio.to_thread(delete_snapshots, SnapshotStore(folder).set_aside(()))
        )
        return folder

    def reserve(self) -> Path:
        """Returns the path for a new snapshot, whose name is its id. It stays as one from `take` does."""
        self._unclaimed.add(id_ := secrets.token_hex(8))
        self._temporary.add(id_)
        return self._temporary_folder / id_

    async def take(
        self,
        order: CompileOrder,
        spec: ModelSpec | None = None,
        first_start: Start | None = None,
        is_code: bool = False,
        env: Mapping[str, str] = {},
    ) -> Snapshot:
        """Takes a snapshot of the source as it is now. It stays until `release`, and then while it is held.

        `spec` is the spec to record, if that differs from the order's. A source that `is_code`, or that has a
        `first_start` of its own, is copied and not compiled. In a server, the caller must hold
        `compile_lock`. `env` holds more variables for the compile.
        """
        folder, env = self.reserve(), {**order.spec.env, **env}
        order, id_ = dataclasses.replace(order, output=str(folder)), folder.name
        try:
            report(Progress("reading"))
            mark = await asyncio.to_thread(fingerprint_of, order, True)
            is_only_copied = is_code or first_start or kind_for(order) not in (MODEL, PIPELINE)
            # A download runs in a child process, because a process can be ended at once and a thread cannot.
            if is_only_copied and not any(map(is_fetched, (order.source, order.spec.artifacts or ""))):
                found = await asyncio.to_thread(snapshot_files, order, Path(order.output), "light")
                paths, launch = SnapshotPaths(*found), None
            else:
                paths, launch = await child.call_async("write-light-snapshot", order, _Taken, env)
        except BaseException as error:
            self.release([id_])
            if isinstance(error, OSError):
                raise SetupError(child.explain(error)) from None
            raise
        if launch and self._server.placement.is_local:
            first_start = functools.partial(_start_compiled, launch)
        if first_start:
            self._first_starts[id_] = first_start
        return Snapshot(id_, spec or order.spec, paths, mark)

    def is_temporary(self, model: Snapshot) -> bool:
        return model.id in self._temporary

    async def order_of(self, name: str, model: Snapshot) -> CompileOrder:
        """Returns the order that runs the snapshot from files on this machine."""
        return model.order(name, self._temporary_folder)

    async def start(
        self, server: Server, model: Snapshot, deployment: Deployment, scaling: Scaling | None
    ) -> None:
        """Starts the snapshot, and returns once a worker answers. Errors name the user's original files."""
        order = await self.order_of(deployment.name, model)
        start: Start = self._first_starts.pop(model.id, Server.start)
        if order.spec.timeout:
            deployment.take_timeout(order.spec.timeout)
        report(Progress("starting"))
        try:
            await start(server, order, deployment, scaling)
        except (SetupError, OSError) as error:
            shown = shown_source(model.spec.source) or "its folder"
            text = server.scratch.renamed(str(error), order.source).replace(order.source, shown)
            if not is_fetched(shown) and (file := Path(file_in(order.source))).is_file():
                text = text.replace(f"{file.parent}/", f"{Path(file_in(shown)).parent}/")
            raise SetupError(text) from None
        folder = snapshot_around(Path(file_in(order.source)))
        if folder and folder not in self._watched and not (model.copy and model.copy.is_compiled):
            self._watched.add(folder)
            self._look_for_writes(deployment.name, folder)

    def _look_for_writes(self, name: str, folder: Path) -> None:
        """Warns if the model writes into its snapshot.

        It checks now, since a container may lose those files.
        """

        def looked(look: asyncio.Future[list[Path] | None]) -> None:
            written = None if look.cancelled() or look.exception() else look.result()
            if written is None:  # The snapshot is gone, or is not a light one.
                self._watched.discard(folder)
            elif not written:
                loop.call_later(_LOOK_FOR_WRITES_SECONDS, self._look_for_writes, name, folder)
            else:
                EndpointLog(name).warning(
                    f"it has written {written[0].name} beside its code, but it runs from a snapshot, so your "
                    "own folder does not get that and a later version will not see it; use a full path"
                )

        loop = asyncio.get_running_loop()
        with contextlib.suppress(RuntimeError):  # The executor refuses work while the process is ending.
            loop.run_in_executor(None, files_written_in, folder).add_done_callback(looked)

    @contextlib.contextmanager
    def holding(self, model: Snapshot) -> Iterator[None]:
        self.holders.append(holder := lambda: [model.id])
        try:
            yield
        finally:
            self.holders.remove(holder)

    def needed(self) -> set[str]:
        return {each for holder in self.holders for each in holder()}

    def release(self, ids: Iterable[str] = ()) -> None:
        """Gives up the claim on `ids`, and drops every snapshot that is not held."""
        self._unclaimed -= set(ids)
        if unneeded := self._temporary - self.needed():
            self._temporary -= unneeded
            self._first_starts = {id_: s for id_, s in self._first_starts.items() if id_ not in unneeded}
            self._drop_from(self._temporary_folder)

    def _drop_from(self, folder: Path) -> None:
        _delete_later(SnapshotStore(folder).set_aside(self.needed()))


async def start_from_a_snapshot(server: Server, order: CompileOrder, scaling: Scaling | None) -> Deployment:
    """Starts one model with no endpoint, for a command. The snapshot and deployment end with the server."""
    snapshots, deployment = Snapshots(server), server.detached(order.name)
    await snapshots.start(server, await snapshots.take(order), deployment, scaling)
    return deployment


def _delete_later(folders: list[Path]) -> None:
    if folders:
        asyncio.get_running_loop().run_in_executor(None, delete_snapshots, folders)


async def _start_compiled(
    launch: Launch, server: Server, order: CompileOrder, deployment: Deployment, scaling: Scaling | None
) -> None:
    await server.start_workers(deployment, with_its_settings(launch, order), scaling)
