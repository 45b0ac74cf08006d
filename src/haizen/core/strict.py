"""Read settings that people write, where a misspelt key must not be ignored."""

import difflib
from collections.abc import Iterable
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from haizen.core.errors import BadInput

T = TypeVar("T")


def hint(given: str, known: Iterable[str], noun: str) -> str:
    """The closest of `known`, or else all of them."""
    known = list(known)
    close = difflib.get_close_matches(given[:100], known, n=1)
    return f"did you mean {close[0]!r}?" if close else f"the {noun} are: {', '.join(known) or 'none'}"


def plain(settings: object) -> dict[str, Any]:
    """As JSON would hold them."""
    return msgspec.json.decode(msgspec.json.encode(settings), type=dict[str, Any])


def convert(value: Any, kind: type[T], ignores_others: bool = False) -> T:
    """`ignores_others` is for a platform's request, most of which means nothing here."""
    if not ignores_others:
        _check_keys(value, inspect.type_info(kind), "")
    try:
        return msgspec.convert(value, kind, str_keys=True)
    except msgspec.ValidationError as error:
        raise BadInput(str(error).replace("`$.", "`")) from None


def _check_keys(value: Any, kind: inspect.Type, where: str) -> None:
    if isinstance(kind, inspect.Metadata):
        _check_keys(value, kind.type, where)
    elif isinstance(kind, inspect.UnionType):
        for each in kind.types:
            _check_keys(value, each, where)
    elif isinstance(kind, inspect.LiteralType) and isinstance(value, str) and value not in kind.values:
        choices = ", ".join(map(str, kind.values))
        raise BadInput(f"{where[1:] or 'it'} cannot be {value[:60]!r}; the choices are: {choices}")
    elif isinstance(kind, inspect.DictType) and isinstance(value, dict):
        for key, item in value.items():
            _check_keys(item, kind.value_type, place := f"{where}.{str(key)[:100]}")
            if isinstance(kind.value_type, inspect.StructType):  # Or msgspec would not say which it is.
                try:
                    convert(item, kind.value_type.cls, ignores_others=True)
                except BadInput as error:
                    raise BadInput(f"{place[1:]}: {error}") from None
    elif isinstance(kind, inspect.VarTupleType) and isinstance(value, list):
        for position, item in enumerate(value):
            _check_keys(item, kind.item_type, f"{where}[{position}]")
    elif isinstance(kind, inspect.StructType) and isinstance(value, dict):
        fields = {field.encode_name: field.type for field in kind.fields}
        for key, item in value.items():
            if key not in fields:
                place = f" in {where[1:]}" if where else ""
                raise BadInput(f"there is no key {str(key)[:60]!r}{place}; {hint(str(key), fields, 'keys')}")
            _check_keys(item, fields[key], f"{where}.{key}")
