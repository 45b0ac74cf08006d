"""Records which parts of a snapshot are shared or linked. Without a manifest, all are private copies."""

import json
import os
import stat
from pathlib import Path

import msgspec
from msgspec import Struct

from haizen.core.errors import SetupError

MANIFEST = ".haizen-snapshot.json"
_FORMAT = 1


class Manifest(Struct):
    """Names are relative to the snapshot. They may not be valid UTF-8, which msgspec cannot write."""

    format: int = _FORMAT
    taken_ns: int = 0
    is_light: bool = False
    shared: list[str] = []  # These are hard links to blobs.
    # These are symlinks to original files, with the path, mtime and size of each.
    files: dict[str, tuple[str, int, int]] = {}
    # These are symlinks to original folders, in which nothing may be newer than `taken_ns`.
    folders: list[str] = []
    # Only a light snapshot has these two.
    copies: dict[str, int] = {}  # The mtime of each file that the snapshot began with.
    origins: dict[str, str] = {}  # The user's folder that each top-level folder mirrors.

    def write(self, snapshot: Path) -> None:
        (snapshot / MANIFEST).write_text(json.dumps(msgspec.to_builtins(self)))


def read_manifest(snapshot: Path) -> Manifest:
    try:
        manifest = msgspec.convert(json.loads((snapshot / MANIFEST).read_bytes()), Manifest)
    except FileNotFoundError:
        return Manifest()
    except ValueError as error:
        raise SetupError(f"{snapshot / MANIFEST} is corrupt: {error}") from None
    if manifest.format > _FORMAT:
        raise SetupError(f"the snapshot in {snapshot} was taken by a newer haizen")
    return manifest


def own_files(snapshot: Path) -> dict[str, int]:
    """The mtime of each file that deleting the snapshot would delete, but for its manifest and bytecode."""
    found = {}
    for folder, folders, names in os.walk(snapshot):
        folders[:] = [each for each in folders if each != "__pycache__"]
        for path in (Path(folder, name) for name in names):
            if stat.S_ISREG((status := path.lstat()).st_mode) and path != snapshot / MANIFEST:
                found[str(path.relative_to(snapshot))] = status.st_mtime_ns
    return found


def snapshot_around(path: Path) -> Path | None:
    """The nearest folder with a manifest that holds `path`, if there is one."""
    return next((each for each in (path, *path.parents) if os.path.exists(each / MANIFEST)), None)  # noqa: PTH110 (it never raises)
