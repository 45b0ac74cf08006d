"""Read haizen.yaml."""

import os
from pathlib import Path

from haizen.artifacts.relative import located
from haizen.core import strict
from haizen.core.errors import BadInput, SetupError, one_line
from haizen.core.specs import Config, Declaration, checked_name
from haizen.serialization.yaml_text import parse_yaml


def read_declarations(file: str | os.PathLike[str]) -> dict[str, Declaration]:
    """Its paths start from its own folder."""
    path = Path(file).expanduser()
    try:
        value = parse_yaml(path.read_bytes(), path.name)
        if not isinstance(value, dict):
            raise BadInput("expected `endpoints:`, with each endpoint's name under it")
        declarations = {}
        for name, declaration in strict.convert(value, Config).endpoints.items():
            given = located(strict.plain(declaration), path.parent, must_exist=False)
            versions = given.get("versions", {})
            given["versions"] = {k: located(v, path.parent, must_exist=False) for k, v in versions.items()}
            declarations[checked_name(name)] = strict.convert(given, Declaration)
        return declarations
    except OSError as error:
        raise SetupError(f"{file}: {error.strerror}") from None
    except (BadInput, RecursionError, ValueError) as error:
        raise SetupError(f"{file}: {one_line(error)}") from None
