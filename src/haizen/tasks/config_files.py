"""Read a model's config files, and refuse the settings that a task does not reproduce."""

import importlib.util
from collections.abc import Collection, Mapping
from typing import Any

from haizen.artifacts.files import ModelFiles
from haizen.core.errors import BadInput, SetupError
from haizen.serialization.text import parse_json, preview


class UnknownTask(Exception):
    """The graph can be served, but its pre- or post-processing is not one that we reproduce."""


def check_keys(
    file: str, config: Mapping[str, Any], known: Collection[str], only: Mapping[str, Any] = {}
) -> None:
    """Refuses any setting that might change an answer without being honoured.

    `known` lists the keys that the caller honours, or that change no answer. A key in `only` is accepted only
    with the value given there, or when it is null or empty.
    """
    for key, value in config.items():
        if key in only:
            if value != only[key] and value not in (None, {}, []):
                raise UnknownTask(f"its {file} sets `{key}` to {preview(value)}, which is not supported")
        elif key not in known:
            raise UnknownTask(f"its {file} has the unknown setting {preview(key)}")


def read_config(files: ModelFiles, name: str) -> Any:
    """A JSON file of the model's, or an empty object if there is none."""
    if name not in files.names:
        return {}
    try:
        config = parse_json(files.path(name).read_bytes())
    except BadInput as error:
        raise SetupError(f"{files.source}: {name} is {error}") from error
    if not isinstance(config, list if name == "modules.json" else dict):
        raise SetupError(f"{files.source}: {name} does not hold a model's settings")
    return config


def is_timms(config: Mapping[str, Any]) -> bool:
    """Whether timm wrote this config.json. transformers' key is `architectures`."""
    return "architecture" in config


def is_installed(*modules: str) -> bool:
    return all(map(importlib.util.find_spec, modules))
