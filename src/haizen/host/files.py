"""haizen's folders, and writes that leave either the old file or the whole new one."""

import fcntl
import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs
from filelock import FileLock

from haizen.core.errors import SetupError


def home_folder() -> Path:
    return Path(os.environ.get("HAIZEN_HOME") or platformdirs.user_data_dir("haizen")).expanduser().absolute()


def cache_folder(kind: str) -> Path:
    folder = home_folder() / "cache" / kind
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SetupError(
            f"cannot create {folder}: {error.strerror}; set HAIZEN_HOME to a writable folder"
        ) from error
    return folder


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def cache_key(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def lock_for(path: Path) -> FileLock:
    """Keeps two processes from making the same cache entry at once."""
    return FileLock(path.with_name(path.name + ".lock"))


def claim_folder(folder: Path) -> int | None:
    """A descriptor that holds it until it is closed or this process ends. None if another holds it."""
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
    """Its files and their names, so that a record which names them survives a loss of power."""
    for path in (*folder.rglob("*"), folder, folder.parent):
        _sync(path)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_durably(destination: Path, data: bytes) -> None:
    """A loss of power leaves the old contents or the new, and the new once this has returned."""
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
    """Hold `lock_for(destination)` around this: it clears what a killed run left behind."""
    partial = destination.with_name(destination.name + ".partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    try:
        yield partial
        shutil.rmtree(destination, ignore_errors=True)
        publish(partial, destination)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
