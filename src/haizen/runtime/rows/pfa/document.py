"""A PFA file, as JSON or YAML, to plain JSON values."""

from pathlib import Path
from typing import Any

from haizen.core.errors import BadInput, SetupError
from haizen.serialization.text import ascii_start, parse_json, preview
from haizen.serialization.yaml_text import parse_yaml

_LOCATOR = "@"  # A mark that a generator may put in any object.


def read_document(path: Path) -> dict[str, Any]:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise SetupError(error.strerror or "it cannot be read") from error
    try:
        is_json = ascii_start(data).startswith(b"{") and path.suffix.lower() not in (".yaml", ".yml")
        document = parse_json(data) if is_json else parse_yaml(data, path.name, is_a_model=True)
    except BadInput as error:
        raise SetupError(str(error)) from None
    if not isinstance(document, dict):
        found = "is empty" if document is None else f"holds {preview(document)}"
        raise SetupError(f"a PFA document is an object with input, output and action, but this {found}")
    return dict(_cleaned(document))


def _cleaned(value: Any) -> Any:
    """Returns the value without PFA's locator marks, and refuses types that JSON does not have."""
    if isinstance(value, list):
        return list(map(_cleaned, value))
    if isinstance(value, dict):
        keys = [key for key in value if key != _LOCATOR]
        return dict(zip(keys, map(_cleaned, map(value.get, keys)), strict=True))
    if value is None or isinstance(value, str | int | float):
        return value
    raise SetupError(f"YAML reads {preview(value)} as a {type(value).__name__}; put it in quotes")
