"""Read settings that people write, where a misspelt key must not be ignored."""

import bisect
import contextlib
import difflib
import functools
import operator
import re
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from haizen.core.errors import BadInput, KeyPath

T = TypeVar("T")
_COMPLAINT = re.compile(r"(?P<cause>.*) - at (?P<of_a_key>`key` in )?`\$(?P<path>[^`]*)`", re.DOTALL)
_STEP = re.compile(r"\.([^.\[]+)|\[(\d+)\]|\[\.\.\.\]")  # A field, a position, or a mapping's entry.


def hint(given: str, known: Iterable[str], noun: str) -> str:
    """Returns advice that names the closest of `known`, or lists them all if none is close."""
    known = list(known)
    close = difflib.get_close_matches(given[:100], known, n=1)
    return f"did you mean {close[0]!r}?" if close else f"the {noun} are: {', '.join(known) or 'none'}"


def plain(settings: object) -> dict[str, Any]:
    """Returns the settings as plain JSON values."""
    return msgspec.json.decode(msgspec.json.encode(settings), type=dict[str, Any])


def convert(value: Any, kind: type[T], ignores_others: bool = False) -> T:
    """Converts `value` to `kind`, or raises a BadInput that names the setting and has its `key_path`.

    `ignores_others` allows unknown keys. It is for a platform's request, most of which means nothing here.
    """
    if not ignores_others:
        _check_keys(value, inspect.type_info(kind), ())
    try:
        return msgspec.convert(value, kind, str_keys=True)
    except msgspec.ValidationError as error:
        raise _refusal(str(error), value, kind) from None


def _refusal(complaint: str, value: Any, kind: type) -> BadInput:
    """msgspec writes `[...]` for a mapping's key, so the key is found by converting fewer entries."""
    if not (found := _COMPLAINT.fullmatch(complaint)):
        return BadInput(complaint)
    steps = _STEP.findall(found["path"] + "[...]" * bool(found["of_a_key"]))
    path: KeyPath = ()
    owner = 0  # This many of the path's first keys name what holds the setting, such as an endpoint.
    for field, position in steps:
        if field or position:
            owner = len(path) if field and path and not any(steps[len(path) - 1]) else owner
            path += (field or int(position),)
        elif isinstance(entries := _at(value, path), dict):
            key = _first_bad_key(entries, functools.partial(_fails_with, complaint, value, kind, path))
            value, path = _replaced(value, path, {key: entries[key]}), (*path, key)
        else:
            break
    cause = f"{found['cause']}{' as a name' * bool(found['of_a_key'])}"
    place = f" - at `{_written(path[owner:])}`" if path else ""
    return BadInput(f"{_written(path[:owner])}{': ' * bool(owner)}{cause}{place}").at_key(*path)


def _first_bad_key(entries: dict[Any, Any], fails: Callable[[dict[Any, Any]], bool]) -> Any:
    """msgspec stops at the first bad entry, so the shortest run of entries that fails ends with it."""
    items = list(entries.items())
    return items[bisect.bisect_left(range(1, len(items)), True, key=lambda n: fails(dict(items[:n])))][0]


def _fails_with(complaint: str, value: Any, kind: type, path: KeyPath, entries: dict[Any, Any]) -> bool:
    try:
        msgspec.convert(_replaced(value, path, entries), kind, str_keys=True)
    except msgspec.ValidationError as error:
        return str(error) == complaint
    return False


def _at(value: Any, path: KeyPath) -> Any:
    with contextlib.suppress(LookupError, TypeError):
        return functools.reduce(operator.getitem, path, value)


def _replaced(value: Any, path: KeyPath, new: Any) -> Any:
    if not path:
        return new
    copy: Any = dict(value) if isinstance(value, dict) else list(value)
    copy[path[0]] = _replaced(value[path[0]], path[1:], new)
    return copy


def _written(path: KeyPath) -> str:
    return "".join(f"[{key}]" if isinstance(key, int) else f".{str(key)[:100]}" for key in path).removeprefix(
        "."
    )


def _check_keys(value: Any, kind: inspect.Type, path: KeyPath) -> None:
    if isinstance(kind, inspect.Metadata):
        _check_keys(value, kind.type, path)
    elif isinstance(kind, inspect.UnionType):
        for each in kind.types:
            _check_keys(value, each, path)
    elif isinstance(kind, inspect.LiteralType) and isinstance(value, str) and value not in kind.values:
        choices = ", ".join(map(str, kind.values))
        raise BadInput(
            f"{_written(path) or 'it'} cannot be {value[:60]!r}; the choices are: {choices}"
        ).at_key(*path)
    elif isinstance(kind, inspect.DictType) and isinstance(value, dict):
        for key, item in value.items():
            _check_keys(item, kind.value_type, (*path, key))
    elif isinstance(kind, inspect.VarTupleType) and isinstance(value, list):
        for position, item in enumerate(value):
            _check_keys(item, kind.item_type, (*path, position))
    elif isinstance(kind, inspect.StructType) and isinstance(value, dict):
        fields = {field.encode_name: field.type for field in kind.fields}
        for key, item in value.items():
            if key not in fields:
                place, advice = f" in {_written(path)}" if path else "", hint(str(key), fields, "keys")
                raise BadInput(f"there is no key {str(key)[:60]!r}{place}; {advice}").at_key(*path, key)
            _check_keys(item, fields[key], (*path, key))
