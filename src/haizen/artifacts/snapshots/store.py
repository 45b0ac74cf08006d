"""A folder of snapshots, each under its id. A snapshot there is either complete or absent."""

import contextlib
import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Container, Iterable, Iterator
from pathlib import Path

from haizen.artifacts.snapshots.blobs import prune_blobs
from haizen.artifacts.snapshots.manifest import MANIFEST, own_files, read_manifest
from haizen.artifacts.unpack import unpack
from haizen.core.errors import SetupError
from haizen.host.files import claim_folder, make_private_folder, sha256_of, sync_tree
from haizen.host.log import log

_UNNEEDED = "unneeded-"
_ROUNDING_NS = 2 * 10**9  # A snapshot may have been copied to a disk that keeps coarser times.


class SnapshotStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def has(self, id_: str) -> bool:
        if not id_.isalnum():
            raise SetupError(f"{id_[:40]!r} cannot name a copy")
        return (self.folder / id_).is_dir()

    @contextlib.contextmanager
    def receiving(self, id_: str) -> Iterator[Path]:
        """Yields a path at which to write an archive for `add`. Only one caller may receive an id at once."""
        for left_behind in self.folder.glob(f"{id_}.*.partial"):
            shutil.rmtree(left_behind, ignore_errors=True)
        with tempfile.TemporaryDirectory(".partial", f"{id_}.", self.folder, True) as scratch:
            yield Path(scratch, "snapshot.tar")

    def add(self, id_: str, archive: Path, digest: str, origin: str) -> None:
        """Unpacks an archive. `digest` may be a prefix of its SHA-256, and `origin` names it in errors."""
        if not sha256_of(archive).startswith(digest):
            raise SetupError(f"{origin} is corrupt: its checksum differs")
        unpack(archive, unpacked := archive.with_name("unpacked"), origin)
        sync_tree(unpacked)
        unpacked.rename(self.folder / id_)

    def set_aside(self, needed: Container[str]) -> list[Path]:
        """Renames the snapshots that are not needed, and returns their folders for `delete_snapshots`."""
        aside = []
        for folder in list(self.folder.glob("*")):
            if folder.name.startswith(_UNNEEDED):  # A killed server may have left it.
                aside.append(folder)
            elif folder.name.partition(".")[0] not in needed:
                with contextlib.suppress(OSError):
                    aside.append(folder.rename(self.folder / f"{_UNNEEDED}{secrets.token_hex(8)}"))
        return aside


def delete_snapshots(folders: Iterable[Path]) -> None:
    """Deletes the folders, and blocks while it does. It skips one that another call is deleting."""
    for folder in folders:
        with contextlib.suppress(OSError):
            if (claim := claim_folder(folder)) is None:
                continue
            try:
                _keep_what_was_written(folder)
                shutil.rmtree(folder, ignore_errors=True)
            finally:
                os.close(claim)
    prune_blobs()


def files_written_in(snapshot: Path) -> list[Path] | None:
    """Returns the files that a model added to or changed in a light snapshot, or None if it is not one."""
    try:
        if not (manifest := read_manifest(snapshot)).is_light:
            return None
    except SetupError:
        return None
    finished, copies = (snapshot / MANIFEST).stat().st_mtime_ns, manifest.copies
    # A file that the model moved here keeps its old time, and may be the only copy.
    return [
        Path(name)
        for name, mtime in own_files(snapshot).items()
        if mtime > finished or name not in copies or abs(mtime - copies[name]) > _ROUNDING_NS
    ]


def _keep_what_was_written(snapshot: Path) -> None:
    """Saves what a model wrote in a light snapshot, since its code meant to write to the user's folder."""
    written = files_written_in(snapshot)
    if not written:
        return
    stamp = time.strftime("%Y%m%dT%H%M%S-")
    try:
        kept = Path(tempfile.mkdtemp("", stamp, make_private_folder("state", "written")))
    except OSError:  # A container may have a home that is read-only.
        kept = Path(tempfile.mkdtemp("", f"haizen-written-{stamp}"))
    for name in written:
        (kept / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(snapshot / name, kept / name)
    log.warning(
        f"a model wrote {written[0].name}{f' and {len(written) - 1:,} more' * (len(written) > 1)} beside its "
        f"code, which ran from a snapshot; what it wrote is now in {kept}. A full path writes elsewhere"
    )
