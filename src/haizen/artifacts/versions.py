"""A folder of numbered versions, as TensorFlow Serving and Triton keep them."""

import contextlib
import os
import re
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from haizen.artifacts.kinds import is_fetched
from haizen.artifacts.remote import buckets
from haizen.core.errors import BadInput, SetupError
from haizen.core.registry import Registry
from haizen.core.reshapes import Reshape
from haizen.serialization.bounds import read_settings

CONFIG_FILE = "config.pbtxt"
_NUMBER = re.compile(r"[0-9]{1,18}")
_MODEL_FILE = re.compile(r"config\.json|.*\.(onnx|pt|pt2|haizen|pb|keras|h5|tflite)")


@dataclass(frozen=True)
class FolderConfig:
    """What a config.pbtxt beside the versions asks for."""

    latest: int | None = 1  # How many of the highest versions are served; None is all.
    only: frozenset[int] | None = None
    file: str = ""  # The name of the model's file in each version's folder.
    usual_file: str = ""  # This file is used if it exists and no `file` is named.
    reshapes: tuple[Reshape, ...] = ()
    is_unbatched: bool | None = None  # Whether tensors lack a batch axis, or None if the config does not say.


FOLDER_CONFIGS = Registry[Callable[[bytes], FolderConfig]]("folder_configs")


@dataclass(frozen=True)
class Version:
    source: str
    fingerprint: object = None  # This changes when any of the version's files does.
    latest: int | None = 1  # As in its folder's `FolderConfig`.
    reshapes: tuple[Reshape, ...] = ()
    is_unbatched: bool = False


def is_version(name: str) -> bool:
    return bool(_NUMBER.fullmatch(name))


def version_folders(names: Iterable[str]) -> dict[int, str]:
    """Finds the numbered folders among files' relative paths, unless a model file lies beside them."""
    names = list(names)
    if any("/" not in name and _MODEL_FILE.fullmatch(name) for name in names):
        return {}
    tops = sorted({name.partition("/")[0] for name in names if "/" in name})
    return {int(top): top for top in tops if is_version(top)}


def list_versions(source: str) -> dict[int, Version]:
    """Returns the versions that a folder's config allows, or none for other sources. It may block."""
    files: dict[str, object]
    if source.startswith(buckets.SCHEMES):
        try:
            files = dict(buckets.listing(source))
        except buckets.Unreachable:
            return {}  # A cached download may exist, and an empty result never unloads a version.
    elif is_fetched(source):
        return {}
    else:
        files = _numbered_files(Path(source).expanduser())
    config, folders = _config_among(source, files), version_folders(files)
    if not folders and replace(config, usual_file="", is_unbatched=None) != FolderConfig():
        raise SetupError(f"{source}: its {CONFIG_FILE} needs the model in a numbered folder, such as 1/")
    if config.only is not None and config.only.isdisjoint(folders):
        raise SetupError(
            f"{source} has none of the versions {sorted(config.only)} that its {CONFIG_FILE} names"
        )
    return {
        number: _version(source, top, files, config)
        for number, top in folders.items()
        if config.only is None or number in config.only
    }


def config_of(source: str) -> FolderConfig:
    """Reads the source's config.pbtxt, or returns the defaults if it has none. It may block."""
    if source.startswith(buckets.SCHEMES):
        return _config_among(source, buckets.listing(source))
    return _config_among(source, {} if is_fetched(source) else _numbered_files(Path(source).expanduser()))


def _config_among(source: str, names: Container[str]) -> FolderConfig:
    if CONFIG_FILE not in names:
        return FolderConfig()
    address = f"{source.rstrip('/')}/{CONFIG_FILE}"
    is_remote = source.startswith(buckets.SCHEMES)
    path = buckets.bucket_files(address, False).path(CONFIG_FILE) if is_remote else Path(address).expanduser()
    try:
        config = FOLDER_CONFIGS[CONFIG_FILE](read_settings(path))
    except OSError as error:
        raise SetupError(f"{address}: {error.strerror}") from None
    except BadInput as error:
        raise SetupError(f"{address}: {error}") from None
    return config


def _version(source: str, top: str, files: Mapping[str, object], config: FolderConfig) -> Version:
    own = sorted((name, mark) for name, mark in files.items() if name.startswith(f"{top}/"))
    entries = {name.split("/")[1] for name, _ in own}
    file = config.file or (config.usual_file if config.usual_file in entries else "")
    models = set(filter(_MODEL_FILE.fullmatch, entries - {"config.json"}))
    if config.reshapes:
        file = file or (min(models) if len(models) == 1 else "")
        if not file.endswith(".onnx"):
            raise SetupError(f"{source}/{CONFIG_FILE}: reshape is supported only for a .onnx file")
    elif models == {file}:  # The whole folder is used then, since it may hold files that the model needs.
        file = ""
    address = f"{source.rstrip('/')}/{top}/{file}".rstrip("/")
    return Version(address, own, config.latest, config.reshapes, bool(config.is_unbatched))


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
