"""Instances with fields. A caller may give a field once for them all, as a zero-shot classifier's labels."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from haizen.core.errors import BadInput
from haizen.core.predictor import Signature


def make_an_object(names: Collection[str], signature: Signature) -> bool:
    """Whether values of these names are an instance's fields. A model of text may also take a text alone."""
    fields = signature.schema.fields
    if signature.takes == "text":
        return any(name in fields and name != "text" for name in names)
    return bool(fields)


def split_parameters(given: Mapping[str, Any], signature: Signature) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns those of a caller's parameters that are fields of an instance, and then the others."""
    fields = signature.schema.fields
    shared = {name: value for name, value in given.items() if name in fields}
    return shared, {name: value for name, value in given.items() if name not in shared}


def without_fields(signature: Signature, shared: Collection[str]) -> Signature:
    """Returns the signature as it is for instances that need not hold the shared fields."""
    if not shared:
        return signature
    schema = signature.schema.instance
    instance = schema | {
        "properties": {name: each for name, each in schema["properties"].items() if name not in shared},
        "required": [name for name in schema.get("required", ()) if name not in shared],
    }
    return replace(signature, schema=replace(signature.schema, instance=instance))


def with_fields(value: Any, shared: Mapping[str, Any], signature: Signature) -> Any:
    """Completes an instance. If only one field is left to give, the value may be that field's alone."""
    if not shared:
        return value
    if not isinstance(value, Mapping):
        left = [name for name in signature.schema.required_fields if name not in shared]
        return {left[0]: value, **shared} if len(left) == 1 else value
    if twice := value.keys() & shared.keys():
        raise BadInput(f"{min(twice)!r} is given both in the input and as a parameter")
    return {**value, **shared}


def as_json_value(value: Any) -> Any:
    """Turns what Python code gives for a list or a scalar, such as a tuple or an array, into JSON's types."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {name: as_json_value(each) for name, each in value.items()}
    return list(map(as_json_value, value)) if isinstance(value, list | tuple) else value
