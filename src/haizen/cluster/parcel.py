"""A model's files on their way to a node, through Ray's object store."""

import asyncio
import contextlib
import dataclasses
import hashlib
import shutil
import tarfile
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from haizen.cluster.wire import Parcel
from haizen.core.errors import SetupError
from haizen.core.settings import CompileOrder
from haizen.core.specs import Spec
from haizen.host import child
from haizen.host.files import cache_folder, lock_for, new_folder, sha256_of
from haizen.serving.records import Kept
from haizen.sources.unpack import unpack

_CHUNK_BYTES = 16 << 20
_ID_LENGTH = 32


async def packed(order: CompileOrder, folder: Path) -> Parcel:
    """Into that new folder. What can be compiled travels as its bundle."""
    order = dataclasses.replace(order, output=str(folder))
    try:
        return await child.call_async(f"{__name__}:_pack", order, Parcel, order.run.env)
    except BaseException:
        await asyncio.to_thread(shutil.rmtree, folder, True)
        raise


def _pack(order: CompileOrder) -> Parcel:
    from haizen.platforms.copies import write_copy

    files, file = Path(order.output, "files"), Path(order.output, "parcel.tar")
    copy = write_copy(dataclasses.replace(order, output=str(files)))
    with tarfile.open(file, "w") as archive:
        archive.add(files, ".", filter=_timeless)
    shutil.rmtree(files)
    return Parcel(Kept(sha256_of(file)[:_ID_LENGTH], Spec.of(order), copy), str(file))


def _timeless(member: tarfile.TarInfo) -> tarfile.TarInfo:
    """So that the same files have the same id, and a node that has them is not sent them again."""
    member.mtime = member.uid = member.gid = 0
    member.uname = member.gname = ""
    return member


def chunks_of(parcel: Parcel) -> Iterator[bytes]:
    with Path(parcel.file).open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            yield chunk


def order_on_this_node(model: Kept, name: str) -> CompileOrder:
    return model.order(name, cache_folder("parcels"))


def is_on_this_node(id_: str) -> bool:
    return (cache_folder("parcels") / id_).is_dir()


def put_on_this_node(id_: str, chunks: Iterable[bytes]) -> None:
    folder = cache_folder("parcels") / id_
    with lock_for(folder), contextlib.ExitStack() as stack:
        if folder.is_dir():
            return
        file, digest = stack.enter_context(tempfile.NamedTemporaryFile(dir=folder.parent)), hashlib.sha256()
        for chunk in chunks:
            digest.update(chunk)
            file.write(chunk)
        file.flush()
        if not digest.hexdigest().startswith(id_):
            raise SetupError("the model's files were damaged on their way")
        partial = stack.enter_context(new_folder(folder))
        partial.rmdir()
        unpack(Path(file.name), partial, "the model")
