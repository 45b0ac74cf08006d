"""The paths in a model's settings."""

import os
from pathlib import Path
from typing import Any

from haizen.artifacts.kinds import is_a_path, split_python_source
from haizen.core.model_spec import PATH_KEYS, ModelSpec
from haizen.core.settings import LABEL_FILES, NAMED_PREPROCESSING


def file_in(source: str) -> str:
    """Returns the source without the :NAME that may follow a Python file."""
    return (split_python_source(source) or (source,))[0]


def is_a_file_setting(key: str, given: str | None) -> bool:
    """Whether that setting names a file on this machine, and not a URL, JSON or a named pre-processing."""
    if not given or (key == "preprocess" and given in NAMED_PREPROCESSING):
        return False
    return is_a_path(given)


def labels_beside(source: str) -> list[Path]:
    """Returns the files of labels that lie beside a source that is one local file."""
    path = Path(os.path.expanduser(source)).absolute()  # noqa: PTH111 (it never raises)
    if not is_a_path(source) or path.suffix == ".haizen" or not os.path.isfile(path):  # noqa: PTH113
        return []
    return list(filter(os.path.isfile, map(path.with_name, LABEL_FILES)))


def located(settings: dict[str, Any], base: Path, must_exist: bool = True) -> dict[str, Any]:
    """Returns the settings with absolute paths, since the server has another working directory."""
    found = dict(settings)
    for name in PATH_KEYS:
        if not isinstance(given := found.get(name), str | os.PathLike) or not (given := os.fspath(given)):
            continue
        path = base / os.path.expanduser(given)  # noqa: PTH111 (it never raises)
        is_here = os.path.exists(file_in(str(path)))  # noqa: PTH110
        is_moved = is_a_file_setting(name, given) and (is_here or not must_exist)
        found[name] = os.path.abspath(path) if is_moved else given  # noqa: PTH100
    if isinstance(kept := found.get("keep_live_samples"), str | os.PathLike) and os.fspath(kept):
        found["keep_live_samples"] = os.path.abspath(base / os.path.expanduser(kept))  # noqa: PTH100, PTH111
    return found


def files_named(spec: ModelSpec) -> list[str]:
    """Returns the local files and folders that the settings name."""
    given = {name: getattr(spec, name) for name in PATH_KEYS}
    return [file_in(each) for name, each in given.items() if is_a_file_setting(name, each)]
