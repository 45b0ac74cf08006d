"""A model's files on their way to a node, through Ray's object store."""

import asyncio
import dataclasses
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from haizen.artifacts.changes import files_under
from haizen.artifacts.relative import is_a_file_setting
from haizen.artifacts.snapshots.pack import pack
from haizen.artifacts.snapshots.store import SnapshotStore
from haizen.core.model_spec import CompileOrder
from haizen.deploy.ray.messages import Artifact
from haizen.host import child
from haizen.host.files import cache_folder, lock_for
from haizen.server.state.records import Snapshot

_CHUNK_BYTES = 16 << 20
_ID_LENGTH = 32
_FILES_OF_FLAGS = ("samples", "input_shapes", "detection", "preprocess", "labels")


async def packed(order: CompileOrder, folder: Path) -> Artifact:
    """Packs the model into `folder`, which must be new. A model that compiles is sent as its bundle."""
    order = dataclasses.replace(order, output=str(folder))
    try:
        return await child.call_async(_pack, order, Artifact, order.spec.env)
    except BaseException:
        await asyncio.to_thread(shutil.rmtree, folder, True)
        raise


def _pack(order: CompileOrder) -> Artifact:
    from haizen.app.snapshots import with_its_samples, write_exported

    files, file = Path(order.output, "files"), Path(order.output, "artifact.tar")
    copy = write_exported(dataclasses.replace(with_its_samples(order), output=str(files)))
    # A model that is not yet a bundle is compiled on the node, which needs the files that flags name.
    given = {key: getattr(order.spec, key) for key in _FILES_OF_FLAGS if not copy.is_compiled}
    paths = {key: Path(each).expanduser() for key, each in given.items() if is_a_file_setting(key, each)}
    names = {key: f"{key}/{path.absolute().name}" for key, path in paths.items()}
    members = {path.relative_to(files).as_posix(): path for path in (files, *sorted(files.rglob("*")))}
    for key, path in paths.items():
        members |= {str(names[key] / each.relative_to(path)): each for each in (path, *files_under(path))}
    with file.open("w+b") as opened:
        digest = pack(members.items(), opened)
    shutil.rmtree(files)
    spec = order.spec.changed(source=".", **names)  # The source is dropped: a URL may hold a password.
    return Artifact(Snapshot(digest[:_ID_LENGTH], spec, copy), str(file))


def chunks_of(artifact: Artifact) -> Iterator[bytes]:
    with Path(artifact.file).open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            yield chunk


def move_into(model: Snapshot, name: str) -> CompileOrder:
    """Changes to the model's folder on this node, and returns the compile order for its files there."""
    folder = cache_folder("parcels") / model.id
    order = model.order(name, folder.parent)
    os.chdir(folder / "files" if (folder / "files").is_dir() else folder)
    given = {key: getattr(order.spec, key) for key in _FILES_OF_FLAGS}
    paths: dict[str, Any] = {
        key: str(folder / each) for key, each in given.items() if is_a_file_setting(key, each)
    }
    return order.changed(**paths)


def is_on_this_node(id_: str) -> bool:
    return SnapshotStore(cache_folder("parcels")).has(id_)


def put_on_this_node(id_: str, chunks: Iterable[bytes]) -> None:
    store = SnapshotStore(cache_folder("parcels"))
    with lock_for(store.folder / id_):
        if store.has(id_):
            return
        with store.receiving(id_) as archive:
            with archive.open("wb") as file:
                file.writelines(chunks)
            store.add(id_, archive, id_, "the model's copy on this node")
