"""haizen's folders, and writes that leave either the old file or the whole new one."""

import fcntl
import hashlib
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs
from filelock import FileLock, Timeout

from haizen.core.errors import SetupError

_HOME_PARTS = ("cache", "edge", "servers", "state")


def home_folder() -> Path:
    return Path(os.environ.get("HAIZEN_HOME") or platformdirs.user_data_dir("haizen")).expanduser().absolute()


def make_private_folder(part: str, *inside: str) -> Path:
    """Makes a folder under HAIZEN_HOME that no other user can reach. Raises OSError."""
    home = home_folder()
    folder = home.joinpath(part, *inside)
    for each in (home, home / part, folder):
        each.mkdir(0o700, parents=True, exist_ok=True)
    _close_the_home(home)
    return folder


def _close_the_home(home: Path) -> None:
    """Removes other users' access to HAIZEN_HOME.

    If the home also holds things that are not haizen's, only haizen's own folders are changed.
    """
    folders = [home / part for part in _HOME_PARTS]
    with suppress(OSError):
        is_shared = home.stat().st_mode & stat.S_ISVTX or not set(home.iterdir()) <= set(folders)
        folders += [] if is_shared else [home]
    for folder in folders:
        with suppress(OSError):  # The folder may be missing, another user's, or on a read-only disk.
            if (mode := stat.S_IMODE(folder.stat().st_mode)) & 0o077:
                folder.chmod(mode & ~0o077)


def private_folder(part: str, *inside: str) -> Path:
    try:
        return make_private_folder(part, *inside)
    except OSError as error:
        folder = home_folder().joinpath(part, *inside)
        raise SetupError(
            f"cannot create {folder}: {error.strerror}; set HAIZEN_HOME to a writable folder"
        ) from error


def cache_folder(kind: str) -> Path:
    return private_folder("cache", kind)


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def cache_key(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def lock_for(path: Path) -> FileLock:
    """Keeps two processes from making the same cache entry at once."""
    return FileLock(path.with_name(path.name + ".lock"))


def remove_abandoned(parent: Path) -> None:
    """Deletes the folders that `new_folder` was making here in processes that were killed."""
    for partial in filter(Path.is_dir, parent.glob("*.partial")):
        with suppress(Timeout, OSError), lock_for(partial.with_suffix("")).acquire(blocking=False):
            shutil.rmtree(partial)


def claim_folder(folder: Path) -> int | None:
    """Locks the folder and returns the lock's descriptor, or None if the folder is already locked.

    The lock lasts until the descriptor is closed or this process ends.
    """
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor


def publish(finished: Path, destination: Path) -> None:
    """Sync a file, or a folder's files, then rename it into place."""
    for path in [finished] if finished.is_file() else finished.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.fsync(file.fileno())
    finished.replace(destination)


def sync_tree(folder: Path) -> None:
    """Syncs a folder's files and directory entries, so that they survive a loss of power."""
    for path in (*folder.rglob("*"), folder, folder.parent):
        if not path.is_symlink():  # A link is synced with its folder.
            _sync(path)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_durably(destination: Path, data: bytes) -> None:
    """Replaces a file atomically. Once this returns, the new contents survive a loss of power."""
    with new_file(destination) as partial:
        partial.write_bytes(data)
    _sync(destination.parent)


@contextmanager
def new_file(destination: Path) -> Iterator[Path]:
    partial = destination.with_name(f".{destination.name}.{os.getpid()}.partial")
    try:
        yield partial
        publish(partial, destination)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def new_folder(destination: Path) -> Iterator[Path]:
    """Yields a temporary folder that replaces `destination` if the block succeeds.

    The caller must hold `lock_for(destination)`, because this deletes any partial folder that it finds.
    """
    partial = destination.with_name(destination.name + ".partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    try:
        yield partial
        shutil.rmtree(destination, ignore_errors=True)
        publish(partial, destination)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
