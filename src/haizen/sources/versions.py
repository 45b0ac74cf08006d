"""A folder of numbered versions, as TensorFlow Serving and Triton keep them."""

import contextlib
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from haizen.sources import buckets
from haizen.sources.kinds import is_fetched

_NUMBER = re.compile(r"[0-9]{1,18}")
_MODEL_FILE = re.compile(r"config\.json|.*\.(onnx|pt|pt2|haizen|pb|keras|h5|tflite)")


@dataclass(frozen=True)
class Version:
    source: str
    fingerprint: object = None  # It changes when any of its files does.


def is_version(name: str) -> bool:
    return bool(_NUMBER.fullmatch(name))


def version_folders(names: Iterable[str]) -> dict[int, str]:
    """Among files' relative paths, the numbered folders that hold any. None, if a model lies beside them."""
    names = list(names)
    if any("/" not in name and _MODEL_FILE.fullmatch(name) for name in names):
        return {}
    tops = sorted({name.partition("/")[0] for name in names if "/" in name})
    return {int(top): top for top in tops if is_version(top)}


def list_versions(source: str) -> dict[int, Version]:
    """Empty for any other kind of source. It may block."""
    files: dict[str, object]
    if source.startswith(buckets.SCHEMES):
        try:
            files = dict(buckets.listing(source))
        except buckets.Unreachable:
            return {}  # A copy may be at hand, and an empty list never unloads a version.
    elif is_fetched(source):
        return {}
    else:
        files = _numbered_files(Path(source).expanduser())
    return {
        number: Version(
            f"{source.rstrip('/')}/{top}",
            sorted((name, mark) for name, mark in files.items() if name.startswith(f"{top}/")),
        )
        for number, top in version_folders(files).items()
    }


def _numbered_files(root: Path) -> dict[str, object]:
    found: dict[str, object] = {}
    with contextlib.suppress(OSError):
        for entry in root.iterdir():
            if not (is_version(entry.name) and entry.is_dir()):
                found[entry.name] = None
                continue
            for path in (Path(folder, name) for folder, _, names in os.walk(entry) for name in names):
                with contextlib.suppress(OSError):
                    status = path.stat()
                    found[path.relative_to(root).as_posix()] = status.st_mtime_ns, status.st_size
    return found
