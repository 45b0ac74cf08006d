"""Put the file, the flags and the environment together, in TorchServe's order."""

import os
import re
from dataclasses import dataclass
from logging import ERROR, INFO, WARNING
from pathlib import Path
from typing import Any

import msgspec

from haizen.core.errors import BadInput, SetupError
from haizen.platforms.torchserve.front import snapshots
from haizen.platforms.torchserve.front.properties import expand, read_properties
from haizen.platforms.torchserve.front.settings import ByNameAndVersion, ModelSettings, Settings
from haizen.serialization.text import parse_json

_FIELDS = {field.name: field for field in msgspec.structs.fields(Settings)}
_JSON_KEYS = ("models", "model_snapshot")
# TorchServe writes these keys about itself into its snapshots, so they draw no warning.
_RECORDED = ("python", "version", "tsConfigFile", "model_server_home", "NUM_WORKERS", snapshots.FORMAT_KEY)

Problem = tuple[int, str]  # A level and a message.
_NEVER_REMEMBERED = ("disable_token_authorization", "enable_model_api")


@dataclass(frozen=True)
class Flags:
    config_file: str | None
    properties: dict[str, str]  # The flags that stand for a key of the file.
    uses_snapshots: bool


@dataclass(frozen=True)
class Configuration:
    settings: Settings
    origin: str
    models: ByNameAndVersion
    snapshot: ByNameAndVersion  # The models to restore.
    startup_models: str  # The models to load besides those, in the syntax of --models.
    # The properties that each new snapshot carries over, or None if snapshots are off.
    remembered: dict[str, str] | None
    problems: list[Problem]  # These are logged once the log files are open.


def configure(flags: Flags) -> Configuration:
    problems: list[Problem] = []
    path, is_a_snapshot = _choose_file(flags, problems)
    origin = str(path or "the default settings")
    stored = read_properties(path) if path else {}
    snapshots.check_format(stored, origin)
    given = {key: (expand(value, f"{origin}: {key}"), f"{origin}: {key}") for key, value in stored.items()}
    given |= {key: (value, f"the flag for {key}") for key, value in flags.properties.items()}
    given |= _from_the_environment({key: value for key, (value, _) in given.items()}, problems)

    values = {}
    for key, (value, where) in given.items():
        if key in _FIELDS and value:
            values[key] = _value_of(key, value, where, problems)
        elif value and key not in (*_JSON_KEYS, *_RECORDED):
            problems.append((WARNING, f"{where} is set, and haizen does not act on it"))
    settings = Settings(**values)
    _check(settings)

    models, snapshot = (_models_in(key, *given.get(key, ("", "")), problems) for key in _JSON_KEYS)
    is_named = "load_models" in flags.properties
    startup_models = settings.load_models if is_named or snapshot is None else ""
    if is_named and settings.load_models != stored.get("load_models"):
        snapshot = {}  # The snapshot was made with another --models.
    remembered = stored | {
        key: value for key, value in flags.properties.items() if key not in _NEVER_REMEMBERED
    }
    if is_a_snapshot:
        problems.append((INFO, f"restoring {origin}; --ncs starts without it"))
    return Configuration(
        settings,
        origin,
        models or {},
        snapshot or {},
        startup_models,
        remembered if flags.uses_snapshots else None,
        problems,
    )


def _choose_file(flags: Flags, problems: list[Problem]) -> tuple[Path | None, bool]:
    """Returns the configuration file to read, and whether it is the newest snapshot."""
    if named := os.environ.get("TS_CONFIG_FILE") or flags.config_file:
        if flags.config_file and named != flags.config_file:
            problems.append((WARNING, f"TS_CONFIG_FILE names {named}, so --ts-config is not read"))
        return Path(named), False
    usual = Path("config.properties")
    if flags.uses_snapshots and (snapshot := snapshots.newest()):
        if usual.is_file() and usual.stat().st_mtime > snapshot.stat().st_mtime:
            problems.append(
                (WARNING, f"{usual} is newer than the snapshot, but is read only with --ts-config or --ncs")
            )
        return snapshot, True
    return (usual if usual.is_file() else None), False


def _from_the_environment(so_far: dict[str, str], problems: list[Problem]) -> dict[str, tuple[str, str]]:
    def is_on(key: str) -> bool:
        return so_far.get(key, "").lower() == "true"

    found = {}
    for name, value in os.environ.items():
        key = name.removeprefix("TS_").lower()
        if not name.startswith("TS_") or key in (
            "config_file",
            "use_env_allowed_urls",
            "enable_envvars_config",
        ):
            continue
        needed = ["enable_envvars_config", *(["use_env_allowed_urls"] if key == "allowed_urls" else [])]
        if all(map(is_on, needed)):
            found[key] = value.strip(), name
        elif key in _FIELDS:
            problems.append(
                (WARNING, f"{name} counts only with {' and '.join(f'{each}=true' for each in needed)}")
            )
    return found


def _value_of(key: str, text: str, where: str, problems: list[Problem]) -> Any:
    kind = _FIELDS[key].type
    if kind is bool:
        if text.lower() not in ("true", "false"):
            problems.append((WARNING, f"{where} is {text!r}, and anything but true is false"))
        return text.lower() == "true"
    try:
        return msgspec.convert(text if kind is str else text.lower(), kind, strict=False)
    except msgspec.ValidationError as error:
        raise SetupError(f"{where} cannot be {text!r}: {str(error).partition(', got')[0]}") from None


def _check(settings: Settings) -> None:
    if not settings.model_store:
        raise SetupError("Missing mandatory parameter --model-store")
    if not Path(settings.model_store).is_dir():
        raise SetupError(f"--model-store directory not found: {settings.model_store}")
    for key, patterns in (
        ("allowed_urls", split_list(settings.allowed_urls)),
        ("blacklist_env_vars", [settings.blacklist_env_vars]),
    ):
        for pattern in patterns:
            try:
                re.compile(pattern)
            except re.error as error:
                raise SetupError(f"{key}: {pattern!r} is not a regular expression: {error}") from None


def split_list(text: str) -> list[str]:
    return [each.strip() for each in text.split(",") if each.strip()]


def _models_in(key: str, text: str, where: str, problems: list[Problem]) -> ByNameAndVersion | None:
    """Parses a JSON table of models. A bad entry is reported and skipped, and the others are used."""
    if not text:
        return None
    try:
        value = parse_json(text.encode(errors="replace"))
    except BadInput as error:
        problems.append((ERROR, f"{where} is {error}; starting without it"))
        return None
    by_name = value.get("models", {}) if key == "model_snapshot" and isinstance(value, dict) else value
    if not isinstance(by_name, dict):
        problems.append((ERROR, f"{where} must be like {{NAME: {{VERSION: {{...}}}}}}; starting without it"))
        return None
    models: ByNameAndVersion = {}
    for name, versions in by_name.items():
        try:
            models |= msgspec.convert({name: versions}, ByNameAndVersion, strict=False)
        except msgspec.ValidationError as error:
            problems.append((ERROR, f"{where}: the entry for {name!r} is not used: {error}"))
            continue
        known = {field.encode_name for field in msgspec.structs.fields(ModelSettings)} | {"runtimeType"}
        for unknown in sorted({each for entry in versions.values() for each in entry} - known):
            problems.append((WARNING, f"{where} sets {unknown} for {name!r}, and haizen does not act on it"))
    return models
