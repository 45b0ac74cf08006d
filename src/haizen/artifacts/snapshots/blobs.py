"""Copy large files cheaply: as a reflink where the disk can, or once for all the snapshots that hold them.

A blob is haizen's own read-only copy of a file, and snapshots hold hard links to it. No snapshot is ever
linked to the user's file, since an edit in place would change both.
"""

import contextlib
import fcntl
import os
import secrets
import shutil
import time
from collections.abc import Callable
from pathlib import Path

from haizen.core.errors import SetupError
from haizen.host.files import cache_key, home_folder, make_private_folder, publish

_FICLONE = 0x40049409
# Every blob has this mtime, so any write can be detected, even one by root, who ignores the read-only mode.
_STAMP_NS = 10**18
_UNUSED_SECONDS = 24 * 3600  # Unused blobs stay this long, so a restarted server can reuse them.
# On some file systems, two writes this close together can leave a file with the same timestamps.
_SETTLED_SECONDS = 2


def reflink(source: Path, target: Path) -> bool:
    """Makes a copy that shares the source's blocks until either is written, if the disk can."""
    with source.open("rb") as original, target.open("wb") as copy, contextlib.suppress(OSError):
        fcntl.ioctl(copy, _FICLONE, original.fileno())
        shutil.copymode(source, target)
        return True
    target.unlink()
    return False


def link_a_copy(source: Path, target: Path) -> None:
    """Links `target` to a blob of `source`, which is read only if it changed since its last snapshot."""
    version = _version_of(source)

    def write(path: Path) -> None:
        shutil.copy(source, path)
        if _version_of(source) != version:
            raise SetupError(f"{source} changed while it was being copied; try again once it is written")

    if time.time() - source.stat().st_ctime < _SETTLED_SECONDS:
        write(target)
    else:
        link_blob(str(source.resolve()), version, write, target)


def link_blob(subject: object, version: object, write: Callable[[Path], None], target: Path) -> None:
    """Links `target` to the blob of this version of `subject`.

    If there is no such blob, `write` creates it, and the blobs of other versions are removed.
    """
    folder, prefix = home_folder() / "cache" / "blobs", cache_key(subject)
    with contextlib.suppress(OSError):  # A container may have a home that is read-only.
        make_private_folder("cache", "blobs")
    blob = folder / f"{prefix}-{cache_key(version)}"
    if not os.access(folder, os.W_OK) or folder.stat().st_dev != target.parent.stat().st_dev:
        write(target)
        return
    with contextlib.suppress(FileNotFoundError):
        if blob.stat().st_mtime_ns == _STAMP_NS:
            _link(blob, target)
            return
    for older in folder.glob(f"{prefix}-*"):
        older.unlink(missing_ok=True)
    partial = folder / f"{secrets.token_hex(8)}.partial"
    try:
        write(partial)
        partial.chmod(partial.stat().st_mode & 0o555)
        os.utime(partial, ns=(_STAMP_NS, _STAMP_NS))
        _link(partial, target)
        publish(partial, blob)
    finally:
        partial.unlink(missing_ok=True)


def was_written_to(path: Path) -> bool:
    """Whether a file that is still shared with other snapshots no longer holds what was copied."""
    with contextlib.suppress(FileNotFoundError):
        status = path.stat()
        return status.st_nlink > 1 and status.st_mtime_ns != _STAMP_NS
    return False


def prune_blobs(at_once: bool = False) -> None:
    """Deletes the blobs that no snapshot has used for a day, or with `at_once` every unused blob."""
    for blob in (home_folder() / "cache" / "blobs").glob("*"):
        with contextlib.suppress(OSError):
            status = blob.stat()  # Its ctime is when it last gained or lost a link.
            is_old = time.time() - status.st_ctime > _UNUSED_SECONDS
            if status.st_nlink == 1 and (is_old or (at_once and blob.suffix != ".partial")):
                blob.unlink()


def _version_of(path: Path) -> tuple[int, ...]:
    """Identifies a file's contents. It includes the ctime, since `cp -p` and others set the mtime back."""
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _link(blob: Path, target: Path) -> None:
    try:
        target.hardlink_to(blob)
    except OSError:  # Some file systems have no hard links, and a link cannot cross mounts.
        shutil.copy(blob, target)
