"""Warn when a worker reads an edited file that lies near its model, but outside the snapshot.

A path that is relative to the working directory leaves the snapshot, and so does `../common`. This is only a
warning, since a model may be meant to pick up changes in such a file.
"""

import contextlib
import itertools
import os
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path

from haizen.artifacts.changes import CODE_AND_WEIGHTS
from haizen.artifacts.snapshots.manifest import Manifest
from haizen.host.log import log

_MAY_CHANGE_ANSWERS = (*CODE_AND_WEIGHTS, ".json", ".yaml", ".yml", ".toml")
_MAX_WARNINGS = 5
_MAX_ENTRIES, _MAX_ENTRIES_OF_A_FOLDER = 2000, 500


def watch_reads_outside(snapshot: Path, manifest: Manifest) -> Callable[[str, bool], None] | None:
    """Returns a function that warns of such reads and never raises, or None if nothing was edited.

    Call that function with each read file's absolute path, and whether the model used a relative one.
    """
    roots = (f"{snapshot}/", f"{snapshot.resolve()}/")
    origins = tuple(f"{each.rstrip('/')}/" for each in manifest.origins.values())
    warned: set[str] = set()

    def is_edited(path: str) -> bool:
        with contextlib.suppress(OSError, ValueError):
            return path.endswith(_MAY_CHANGE_ANSWERS) and Path(path).stat().st_ctime_ns > manifest.taken_ns
        return False

    def warn_of_a_read(path: str, is_relative: bool) -> None:
        tops = roots + origins * is_relative
        rest = next((path[len(top) - 1 :] for top in tops if path.startswith(top)), None)
        if rest is None or "/." in rest or "/site-packages/" in rest:  # Those are caches and libraries.
            return
        if path in warned or len(warned) == _MAX_WARNINGS or not is_edited(path):
            return
        if not (real := os.path.realpath(path)).startswith(roots):
            warned.add(path)
            log.warning(
                f"{real} has changed since this version started, and the model reads it from outside its "
                "snapshot, so workers may answer differently; keep it in the model's folder and find it "
                "through __file__, or serve the model again"
            )

    return warn_of_a_read if any(map(is_edited, _files_near(manifest))) else None


def _files_near(manifest: Manifest) -> Iterator[str]:
    """Yields the originals of the copied files, then a bounded number of neighbours, nearest first."""
    for place, origin in manifest.origins.items():
        names = [name for name in manifest.copies if name.startswith(f"{place}/")]
        originals = [origin.rstrip("/") + name.removeprefix(place) for name in names]
        yield from originals
        if originals:
            folder = Path(min(originals, key=lambda each: each.count("/"))).parent
            parents = [each for each in folder.parents if each.is_relative_to(origin)]
            yield from itertools.islice(_breadth_first(parents), _MAX_ENTRIES)


def _breadth_first(folders: list[Path]) -> Iterator[str]:
    queue = deque(map(str, folders))
    while queue:
        with contextlib.suppress(OSError), os.scandir(queue.popleft()) as entries:
            for entry in itertools.islice(entries, _MAX_ENTRIES_OF_A_FOLDER):
                yield entry.path
                if entry.name[0] != "." and entry.is_dir(follow_symlinks=False):
                    queue.append(entry.path)
