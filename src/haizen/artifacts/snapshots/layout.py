"""The folders of a light snapshot. The walk is bounded, since a model may lie in a home folder."""

import contextlib
import heapq
import itertools
import os
from pathlib import Path
from typing import NamedTuple

from haizen.artifacts.changes import CONTEXT_MARK
from haizen.artifacts.snapshots.manifest import MANIFEST
from haizen.host.files import home_folder

MAX_ENTRIES = 2000
_MAX_ENTRIES_OF_A_FOLDER = 500  # A larger folder that is not a package is assumed to be a data set.
_PARENTS = 2
_MARKS_OF_A_PROJECT = (".git", "pyproject.toml", "setup.py")


class Layout(NamedTuple):
    files: list[tuple[int, Path, Path]]  # The size, the original and the target of each.
    linked_folders: list[Path]


def lay_out(root: Path, destination: Path, snapshot: Path) -> Layout:
    """Makes the folders of `root` under `destination`, or links to them. The files are left to the caller."""
    layout, left, seen = Layout([], []), MAX_ENTRIES, {root: destination}
    second_names = []
    ours = _our_folders(snapshot)
    queue = [(False, 0, root, destination)]  # Packages are visited first, then the shallowest folders.
    while queue:
        is_data, level, folder, place = heapq.heappop(queue)
        most = min(left, _MAX_ENTRIES_OF_A_FOLDER) if is_data else left
        if (entries := _entries_of(folder, max(most, 0) if level else None)) is None:
            place.symlink_to(folder)
            layout.linked_folders.append(place)
            continue
        place.mkdir(exist_ok=True)
        left -= len(entries) if level else 0
        for path in entries:
            target = place / path.name
            with contextlib.suppress(OSError):
                if path.is_file():
                    layout.files.append((path.stat().st_size, path, target))
                    continue
            if path.name == "__pycache__" or (real := Path(os.path.realpath(path))) in ours:
                continue
            if not _may_be_the_models(path):
                _link(target, path, ours)
            elif real in seen:
                second_names.append((target, real))
            else:
                seen[real] = target
                heapq.heappush(queue, (not _has(path, "__init__.py"), level + 1, path, target))
    # A folder may have two names, as when `current` links to `v2`. Both must lead to the same files.
    for target, real in second_names:
        if seen[real].is_symlink():
            target.symlink_to(real)
            layout.linked_folders.append(target)
        else:
            target.symlink_to(os.path.relpath(seen[real], target.parent))
    return layout


def with_parents(root: Path, place: Path, snapshot: Path) -> tuple[Path, Path]:
    """Links to what lies near `root`, up to the top of its project, so that `../weights` is found.

    Returns the folder that `place` now stands for, and where `root` goes under `place`.
    """
    tops = (n for n, each in enumerate(root.parents, 1) if any(_has(each, m) for m in _MARKS_OF_A_PROJECT))
    children = [root, *root.parents][:-1][: max([_PARENTS, *tops])]
    ours = _our_folders(snapshot)
    for child in reversed(children):
        for sibling in _entries_of(child.parent, _MAX_ENTRIES_OF_A_FOLDER) or ():
            if sibling != child and sibling.name != MANIFEST:
                _link(place / sibling.name, sibling, ours)
        (place := place / child.name).mkdir()
    return children[-1].parent if children else root, place


def _our_folders(snapshot: Path) -> tuple[Path, ...]:
    return home_folder().resolve(), snapshot.resolve()


def _link(target: Path, original: Path, ours: tuple[Path, ...], is_nested: bool = False) -> None:
    """Links to `original`, but leaves out our own folders if it holds them.

    A link that led back to the snapshot would trap any program that follows links, such as a backup.
    """
    real = Path(os.path.realpath(original))
    if not any(each.is_relative_to(real) for each in ours):
        target.symlink_to(original)
    elif real in ours or (is_nested and original.is_symlink()):
        return
    elif (entries := _entries_of(original, _MAX_ENTRIES_OF_A_FOLDER)) is None:
        target.symlink_to(original)
    else:
        target.mkdir()
        for each in entries:
            _link(target / each.name, each, ours, is_nested=True)


def _entries_of(folder: Path, most: int | None) -> list[Path] | None:
    """Lists a folder. Given `most`, it returns None if the folder has more entries or is unreadable."""
    try:
        with os.scandir(folder) as entries:
            names = [each.name for each in itertools.islice(entries, None if most is None else most + 1)]
    except OSError:
        if most is None:
            raise
        return None
    return None if most is not None and len(names) > most else [folder / name for name in sorted(names)]


def _may_be_the_models(path: Path) -> bool:
    """Whether it is a folder that `files_under` would enter."""
    return (
        _has(path, ".")
        and path.name[0] != "."
        and not _has(path, "pyvenv.cfg")
        and not _has(path, CONTEXT_MARK)
    )


def _has(folder: Path, name: str) -> bool:
    return os.path.exists(f"{folder}/{name}")  # noqa: PTH110 (it never raises)
