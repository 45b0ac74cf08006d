"""models.config: which models to serve, which of their versions, and under which labels."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from haizen.artifacts.kinds import is_fetched
from haizen.core.errors import BadInput, SetupError, one_line
from haizen.serialization.bounds import read_settings
from haizen.serialization.text import decode_text
from haizen.server.control.sources.contents import Policy

_NAME = re.compile(r"[^/:\s]{1,200}")


@dataclass(frozen=True)
class ConfiguredModel:
    name: str
    source: str
    policy: Policy


def is_config(source: str) -> bool:
    path = Path(source).expanduser()
    if path.suffix in (".config", ".conf", ".cfg"):
        return not is_fetched(source) and not path.is_dir()
    if path.suffix not in ("", ".txt", ".pbtxt", ".txtpb") or not path.is_file():
        return False
    with path.open("rb") as file:
        return b"model_config_list" in file.read(4096)


def read_config(source: str) -> list[ConfiguredModel]:
    from google.protobuf import text_format

    from haizen.protocols.protos import serving

    path = Path(source).expanduser().absolute()
    try:
        config = text_format.Parse(decode_text(read_settings(path)), serving.ModelServerConfig())
        return models_in(config, path.parent)
    except OSError as error:
        raise SetupError(f"{source}: {error.strerror}") from None
    except (text_format.ParseError, BadInput, RecursionError) as error:
        raise SetupError(f"{source}: {one_line(error)}") from None


def models_in(config: Any, folder: Path) -> list[ConfiguredModel]:
    """A relative base_path starts at `folder`."""
    if not config.HasField("model_config_list"):
        raise BadInput('expected model_config_list { config { name: "..." base_path: "..." } }')
    models: dict[str, ConfiguredModel] = {}
    for each in config.model_config_list.config:
        if not _NAME.fullmatch(each.name) or not each.base_path:
            raise BadInput(
                f"each config needs a base_path, and a name with no '/', ':' or space; got {each.name!r}"
            )
        if each.name in models:
            raise BadInput(f"two models are named {each.name!r}")
        path = each.base_path
        source = path if is_fetched(path) else str(folder / Path(path).expanduser())
        models[each.name] = ConfiguredModel(each.name, source, _policy(each))
    return list(models.values())


def _policy(config: Any) -> Policy:
    given, labels = config.model_version_policy, dict(config.version_labels)
    if given.HasField("specific"):
        if not (numbers := frozenset(given.specific.versions)):
            raise BadInput(f"{config.name}: the specific policy names no version")
        if strays := {label for label, number in labels.items() if number not in numbers}:
            raise BadInput(
                f"{config.name}: the label {min(strays)!r} is for a version that its policy leaves out"
            )
        return Policy(None, numbers, labels)
    return Policy(None if given.HasField("all") else given.latest.num_versions or 1, None, labels)
