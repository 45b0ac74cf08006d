"""Tell whether a local source's files have changed."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from haizen.core.settings import CompileOrder
from haizen.host.files import cache_key, home_folder
from haizen.sources.kinds import split_python_source

_DEPTH_WITHOUT_CODE = 2


def fingerprint_of(order: CompileOrder, with_neighbours: bool = True) -> str:
    """It may block. A remote source counts as unchanged. Neighbours are the code beside a Python file."""
    python = None if with_neighbours else split_python_source(order.source)
    own = Path(python[0]).expanduser().absolute() if python else None
    marks = {path: mark for path, mark in marks_of(order.source).items() if own in (None, path)}
    marks |= marks_of(order.run.artifacts or "")
    return cache_key(sorted((str(path), mark) for path, mark in marks.items()))


def marks_of(source: str) -> dict[Path, tuple[int, int]]:
    found = {}
    for path in _watched(source) if source else ():
        with contextlib.suppress(OSError):
            status = path.stat()
            found[path] = status.st_mtime_ns, status.st_size
    return found


def _watched(source: str) -> Iterator[Path]:
    python = split_python_source(source)
    path = Path(python[0] if python else source).expanduser().absolute()
    if not path.is_dir():
        yield path
    if python and path.exists():
        yield path.with_name("requirements.txt")
    elif not path.is_dir():
        return
    for folder, folders, files in os.walk(path.parent if python else path):
        names = [name for name in files if name[0] != "." and (not python or name.endswith(".py"))]
        yield from (Path(folder, name) for name in names)
        # Deep down, a folder with no code is taken to lead to none: it may be a large data set.
        is_shallow = len(Path(folder).parts) - len(path.parts) < _DEPTH_WITHOUT_CODE
        is_code = "pyvenv.cfg" not in files and (names or not python or is_shallow)
        folders[:] = [name for name in folders if Path(folder, name) != home_folder()]
        folders[:] = [name for name in folders if is_code and name[0] != "." and name != "__pycache__"]
