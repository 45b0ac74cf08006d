"""Read haizen.yaml."""

import os
from pathlib import Path
from typing import Any

from haizen.codecs.yaml_text import parse_yaml
from haizen.core import strict
from haizen.core.errors import BadInput, SetupError, one_line
from haizen.core.specs import PATH_KEYS, Config, Declaration, checked_name
from haizen.sources.kinds import is_a_path, split_python_source


def located(settings: dict[str, Any], base: Path, must_exist: bool = True) -> dict[str, Any]:
    """With its paths made absolute, since the server has another working folder."""
    found = dict(settings)
    for name in PATH_KEYS:
        if not isinstance(given := found.get(name), str | os.PathLike) or not (given := os.fspath(given)):
            continue
        path = base / os.path.expanduser(given)  # noqa: PTH111 (it never raises)
        is_here = os.path.exists((split_python_source(str(path)) or (path,))[0])  # noqa: PTH110
        found[name] = os.path.abspath(path) if is_a_path(given) and (is_here or not must_exist) else given  # noqa: PTH100
    return found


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
