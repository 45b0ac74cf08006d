"""Keep a model from reading a file that its snapshot only links to, once that file has changed."""

import contextlib
import functools
import importlib.util
import os
import secrets
import sys
from pathlib import Path
from typing import Any

from haizen.artifacts.changes import CODE_AND_WEIGHTS, LOGS, changed_among
from haizen.artifacts.snapshots.blobs import was_written_to
from haizen.artifacts.snapshots.manifest import Manifest, read_manifest, snapshot_around
from haizen.artifacts.snapshots.outside import watch_reads_outside
from haizen.core.errors import SetupError
from haizen.host.log import log
from haizen.host.tracebacks import ORIGINAL_FOLDERS


def check_snapshot(path: Path) -> None:
    """Checks the snapshot that holds `path`, if any. Call it before a model loads from there.

    Changed code or weights are refused. Any other changed file may have nothing to do with the model, so
    it only becomes unreadable, for native code too.
    """
    if snapshot := snapshot_around(path):
        _check(snapshot, read_manifest(snapshot))


def guard_snapshot(path: Path) -> None:
    """Runs `check_snapshot` in a worker, and makes Python refuse to open a linked file that changes."""
    if snapshot := snapshot_around(path):
        _guard(snapshot)


def changed_error(original: object) -> SetupError:
    return SetupError(
        f"{original} has changed since this version started, and there was too much beside the model to "
        "keep a copy; restore it, or serve or deploy the model again"
    )


def changed_links(manifest: Manifest) -> dict[str, str]:
    """The originals that are no longer as they were, by the names of their links."""
    changed = set(
        changed_among({original: (mtime, size) for original, mtime, size in manifest.files.values()})
    )
    return {name: original for name, (original, *_) in manifest.files.items() if original in changed}


def is_newer(path: str | Path, manifest: Manifest) -> bool:
    """Whether a file in a linked folder has changed since the snapshot was taken. Logs do not count."""
    with contextlib.suppress(OSError):
        return not str(path).endswith(LOGS) and Path(path).stat().st_ctime_ns > manifest.taken_ns
    return False


def _check(snapshot: Path, manifest: Manifest) -> None:
    for name in manifest.shared:
        if was_written_to(snapshot / name):
            raise SetupError(
                f"a model has written to its copy of {Path(name).name}, which versions share; "
                "have it write elsewhere, and serve or deploy it again"
            )
    changed = changed_links(manifest)
    for name, original in changed.items():
        if name.endswith(CODE_AND_WEIGHTS):
            raise changed_error(original)
    for name, (original, *_) in manifest.files.items():
        # A changed file's link is pointed at a folder, which no reader can open as a file.
        link, wanted = snapshot / name, "." if name in changed else original
        if link.is_symlink() and str(link.readlink()) != wanted:
            (other := link.with_name(f".{secrets.token_hex(8)}")).symlink_to(wanted)
            other.replace(link)
            if name in changed:
                log.warning(f"{original} has changed since this version started, so it can no longer read it")


@functools.cache
def _guard(snapshot: Path) -> None:
    _check(snapshot, manifest := read_manifest(snapshot))
    roots = {snapshot, snapshot.resolve()}
    for place, origin in manifest.origins.items():
        ORIGINAL_FOLDERS.update({f"{root / place}/": f"{origin.rstrip('/')}/" for root in roots})
    warn_of_a_read = watch_reads_outside(snapshot, manifest)
    # An audit hook slows every call of `id`, and so `deepcopy` too. Most workers therefore get none.
    if not manifest.files and not manifest.folders and not warn_of_a_read:
        return
    files = {str(root / name): mark for root in roots for name, mark in manifest.files.items()}
    folders = tuple(f"{root / name}/" for root in roots for name in manifest.folders)
    written: set[str] = set()  # A worker may read back what it wrote itself.

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "os.rename" and (path := _absolute(arguments[1])).startswith(folders):
            written.add(path)
        if event != "open" or isinstance(arguments[0], int):
            return
        path = _absolute(arguments[0])
        is_a_write = arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if path in written:
            return
        if path not in files and not path.startswith(folders):
            if warn_of_a_read and not is_a_write:
                warn_of_a_read(_source_of(path), not Path(os.fsdecode(arguments[0])).is_absolute())
        elif is_a_write:
            written.add(path)
        elif path in files:
            original, mtime, size = files[path]
            if changed_among({original: (mtime, size)}):
                raise changed_error(original)
        elif is_newer(_source_of(path), manifest):
            raise changed_error(os.path.realpath(_source_of(path)))

    sys.addaudithook(on_event)


def _absolute(path: str | bytes) -> str:
    with contextlib.suppress(OSError):  # The working folder may be gone.
        return os.path.abspath(os.fsdecode(path))  # noqa: PTH100 (a link keeps its own name)
    return ""


def _source_of(path: str) -> str:
    """Maps a .pyc to its source file, since Python may write bytecode at any time."""
    with contextlib.suppress(ValueError):
        return importlib.util.source_from_cache(path) if path.endswith(".pyc") else path
    return path
