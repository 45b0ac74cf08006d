"""Reads the JSON bodies of these APIs, in which every key is honoured or refused by name."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, TypeVar

import msgspec

from haizen.core import strict
from haizen.core.errors import BadInput
from haizen.core.messages import JSON_TYPE, Result
from haizen.core.predictor import Call, Signature
from haizen.modalities.values import to_json
from haizen.serialization.json_bodies import parse_body
from haizen.serialization.text import preview

T = TypeVar("T")
Count = Annotated[int, msgspec.Meta(ge=1, le=999_999_999)]
_NOT_WARNINGS = ("server-timing",)


class Body(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """The keys of one route's body, beside `model`."""


def read_object(body: bytes, name: str) -> dict[str, Any]:
    """Returns the body's keys, without `model` and nulls. `name` is the model that the front chose."""
    if not body:
        raise BadInput("the body is empty; send a JSON object")
    given = parse_body(body)
    if not isinstance(given, dict):
        raise BadInput(f"the body must be a JSON object; got {preview(given)}")
    if (named := given.pop("model", None)) not in (None, "", name):
        raise BadInput(
            f"the body names the model {preview(named)}, but the request went to {name!r}; name it once, "
            'with a plain "model" key in UTF-8'
        ).at_key("model")
    return without_nulls(given)


def without_nulls(given: Mapping[str, Any]) -> dict[str, Any]:
    """Drops nulls, which clients send for what their user left out."""
    return {key: value for key, value in given.items() if value is not None}


def as_body(given: dict[str, Any], kind: type[T]) -> T:
    try:
        return msgspec.convert(given, kind)
    except msgspec.ValidationError:
        return strict.convert(given, kind)  # This is slower, and names the key at fault.


def task_parameters(
    given: Mapping[str, Any], signature: Signature, withheld: Collection[str] = ()
) -> dict[str, Any]:
    """Returns the parameters that are given, and refuses any that the task would ignore."""
    known = [each.name for each in signature.schema.parameters if each.name not in withheld]
    parameters = without_nulls(given)
    for name in parameters:
        if name not in known:
            advice = strict.hint(name, known, "parameters")
            raise BadInput(f"this model has no parameter {name[:60]!r}; {advice}").at_key(name)
    return parameters


def warnings_of(call: Call) -> list[str]:
    """Returns the notices for the reply's body, since these APIs' clients do not show headers."""
    return [f"{name}: {value}" for name, value in call.notices.items() if name not in _NOT_WARNINGS]


def json_reply(value: Any) -> Result:
    return Result(200, [JSON_TYPE], to_json(value) + b"\n")
