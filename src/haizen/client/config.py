"""Read haizen.yaml."""

import os
from pathlib import Path

from haizen.artifacts.relative import located
from haizen.core import strict
from haizen.core.errors import BadInput, SetupError, one_line, under_key
from haizen.core.specs import Config, Declaration, checked_name
from haizen.serialization.yaml_text import naming_lines, parse_yaml


def read_declarations(file: str | os.PathLike[str]) -> dict[str, Declaration]:
    """Returns the endpoints that the file declares. Relative paths start from the file's own folder."""
    path = Path(file).expanduser()
    try:
        value = parse_yaml(data := path.read_bytes(), path.name)
        if not isinstance(value, dict):
            raise BadInput("expected `endpoints:`, with each endpoint's name under it")
        declarations = {}
        with naming_lines(data):
            for name, declaration in strict.convert(value, Config).endpoints.items():
                with under_key("endpoints", name):
                    _check(checked_name(name), declaration)
                    declarations[name] = _located(declaration, path.parent)
        return declarations
    except OSError as error:
        raise SetupError(f"{file}: {error.strerror}") from None
    except (BadInput, RecursionError, ValueError) as error:
        raise SetupError(f"{file}: {one_line(error)}") from None


def _check(name: str, declaration: Declaration) -> None:
    """Makes the server's checks early, because only the client can name the line of the file at fault."""
    for alias, version in declaration.versions.items():
        with under_key("versions", alias):
            version.order(name), version.scaling()
    if not declaration.versions:
        declaration.order(name), declaration.scaling()


def _located(declaration: Declaration, folder: Path) -> Declaration:
    given = located(strict.plain(declaration), folder, must_exist=False)
    versions = given.get("versions", {})
    given["versions"] = {alias: located(each, folder, must_exist=False) for alias, each in versions.items()}
    return strict.convert(given, Declaration)
