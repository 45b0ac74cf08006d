"""Bodies whose instances have several fields, such as a pair of texts."""

import re
from collections.abc import Sequence
from typing import Any

from haizen.core.columns import Column
from haizen.core.errors import BadInput
from haizen.core.modality import modality_named
from haizen.core.predictor import Description, Signature
from haizen.modalities.table.bodies import read_body
from haizen.modalities.tensor_view import signature_taking
from haizen.serialization.bodies import is_json, set_parameter
from haizen.serialization.json_bodies import parse_body
from haizen.serialization.text import parse_json

_HEADER_BYTES = 10_000


def other_fields(signature: Signature) -> list[str]:
    """Returns the fields that an instance of text may have besides the text."""
    fields = signature.schema.instance.get("properties", ())
    return [name for name in fields if name != "text"] if modality_named(signature.takes).is_text else []


def without_parameters(value: Any, signature: Signature, parameters: dict[str, Any]) -> Any:
    """Moves the task's parameters out of a request's only instance, where they stand beside its fields."""
    if not (names := _parameters_in(value, signature)):
        return value
    for name in names:
        set_parameter(parameters, name, value[name])
    return {name: each for name, each in value.items() if name not in names}


def refuse_parameters(instances: list[Any], signature: Signature) -> None:
    """A parameter applies to a whole request, so an instance in a list cannot have its own."""
    for position, value in enumerate(instances):
        if names := _parameters_in(value, signature):
            raise BadInput(
                f"{names[0]!r} is a parameter of the whole request, and no field of an instance; send "
                f'{{"instances": [...], "parameters": {{"{names[0]}": ...}}}}'
            ).at_instance(position, len(instances))


def _parameters_in(value: Any, signature: Signature) -> Sequence[str]:
    if not isinstance(value, dict) or len(value) < 2:
        return ()
    return [each.name for each in signature.schema.parameters if each.name in value]


def signature_for(body: bytes, default: Signature, description: Description) -> Signature:
    """Returns the task's companion whose fields the first instance has, or else the default."""
    own = default.schema.instance.get("properties", ())
    others = (name for each in description.signatures for name in each.schema.instance.get("required", ()))
    # The search spares a usual request from being parsed twice.
    if not any(b'"%s"' % name.encode() in body for name in others if name not in own):
        return default
    value = parse_body(body) if is_json(body, b"", may_be_any_text=True) else None
    if isinstance(value, dict):
        value = value.get("instances", value.get("inputs", value))
    first = value[0] if isinstance(value, list) and value else value
    found = signature_taking(description, default, first if isinstance(first, dict) else ())
    return found if found.schema.instance else default


def objects_in_csv(
    body: bytes, content_type: bytes, signature: Signature, parameters: dict[str, Any]
) -> list[dict[str, Any]]:
    """Returns the rows of a table whose header names `text` and another field, and nothing for any other."""
    header = re.split(r"\s*[,;|\t]\s*", body[:_HEADER_BYTES].splitlines()[0].decode("utf-8-sig", "replace"))
    cells = {cell.strip('" ').lower() for cell in header}
    if not (others := [name for name in other_fields(signature) if name in cells]) or len(cells) < 2:
        return []
    names, fields = ["text", *others], signature.schema.instance["properties"]
    rows, _ = read_body(body, content_type, [Column(name, "text") for name in names], parameters)
    return [
        {
            name: (cell or "") if fields[name]["type"] == "string" else parse_json((cell or "").encode())
            for name, cell in zip(names, row, strict=True)
        }
        for row in rows
    ]
