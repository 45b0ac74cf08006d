"""Avro's JSON encoding. On the way in, a union's tag may be left out where only one reading is possible."""

import math
import re
from typing import Any

from haizen.core.errors import BadInput
from haizen.runtime.rows.pfa.types import (
    BOOLEAN,
    BYTES,
    DOUBLE,
    FLOAT,
    INT,
    LONG,
    NULL,
    NUMBERS,
    STRING,
    ArrayOf,
    Enum,
    Fixed,
    MapOf,
    Record,
    Type,
    Union,
)
from haizen.runtime.rows.pfa.values import RANGES, branch_and_value, into_union, to_single
from haizen.serialization.text import preview

# These numbers arrive as text: JSON cannot spell infinity or NaN, and YAML 1.1 reads 1e5 as a string.
_NUMBER_AS_TEXT = re.compile(r"[-+]?(inf|infinity|nan|\d+(\.\d*)?e[-+]?\d+)", re.IGNORECASE | re.ASCII)
_WHOLE_FIRST: tuple[Type, ...] = (INT, LONG, DOUBLE, FLOAT)


class _Misfit(Exception):
    path = ""


def decode(type_: Type, data: Any, name: str) -> Any:
    """Raises BadInput, with the path from `name` to the part at fault."""
    try:
        return _decode(type_, data)
    except _Misfit as misfit:
        path = name + misfit.path
        raise BadInput(f"{path if len(path) < 160 else f'{path[:60]} ... {path[-90:]}'}: {misfit}") from None
    except RecursionError:
        raise BadInput(f"{name} is nested too deeply") from None


def encode(type_: Type, value: Any) -> Any:
    if isinstance(type_, Union):
        branch, bare = branch_and_value(type_, value)
        return None if branch is NULL else {branch.tag: encode(branch, bare)}
    if isinstance(type_, Record):
        return {name: encode(field, value[name]) for name, field in type_.fields.items()}
    if isinstance(type_, ArrayOf):
        return [encode(type_.items, item) for item in value]
    if isinstance(type_, MapOf):
        return {key: encode(type_.items, item) for key, item in value.items()}
    return value


def _decode(type_: Type, data: Any) -> Any:
    if type_ in NUMBERS:
        return _number(type_, data)
    if isinstance(type_, Union):
        return _union(type_, data)
    if isinstance(type_, Record) and isinstance(data, dict):
        return _record(type_, data)
    if isinstance(type_, ArrayOf) and isinstance(data, list):
        return [_part(type_.items, item, position) for position, item in enumerate(data)]
    if isinstance(type_, MapOf) and isinstance(data, dict):
        return {key: _part(type_.items, item, key) for key, item in data.items()}
    if isinstance(type_, Enum) and data not in type_.symbols:
        symbols = ", ".join(type_.symbols[:12]) + " ..." * (len(type_.symbols) > 12)
        raise _Misfit(f"expected one of {symbols}, got {preview(data)}")
    if not _is_simple(type_, data):
        raise _misfit(type_, data)
    return data


def _misfit(type_: Type, data: Any) -> _Misfit:
    return _Misfit(f"expected {'the record ' * isinstance(type_, Record)}{type_}, got {preview(data)}")


def _is_simple(type_: Type, data: Any) -> bool:
    if not isinstance(data, str):
        return (type_ is NULL and data is None) or (type_ is BOOLEAN and isinstance(data, bool))
    if type_ is BYTES or (isinstance(type_, Fixed) and len(data) == type_.size):
        return max(data, default="") <= "\xff"
    return type_ is STRING or isinstance(type_, Enum)


def _part(type_: Type, data: Any, key: str | int) -> Any:
    try:
        return _decode(type_, data)
    except _Misfit as misfit:
        misfit.path = f".{key}{misfit.path}"
        raise


def _number(type_: Type, data: Any) -> float:
    if isinstance(data, str) and type_ not in RANGES and _NUMBER_AS_TEXT.fullmatch(data):
        data = float(data)
    if isinstance(data, bool) or not isinstance(data, int | float):
        raise _misfit(type_, data)
    if type_ in RANGES:
        if isinstance(data, float) and not data.is_integer():
            raise _misfit(type_, data)
        if int(data) in RANGES[type_]:
            return int(data)
    elif isinstance(data, float) or abs(data) < 2**1023:
        number = to_single(float(data)) if type_ is FLOAT else float(data)
        if math.isfinite(number) or not math.isfinite(data):
            return number
    raise _Misfit(f"{preview(data)} is out of range for the type {type_}")


def _record(record: Record, data: dict[str, Any]) -> dict[str, Any]:
    if absent := [name for name in record.fields if name not in data]:
        # Beside an unknown field, an absent one is more likely misspelt than meant to take its default.
        unknown = [name for name in data if name not in record.fields]
        if missing := absent if unknown else [name for name in absent if name not in record.defaults]:
            others = f", and {preview(unknown[0])} is not one of its fields" if unknown else ""
            raise _Misfit(f"the field {missing[0]!r} of {record} is missing{others}")
        data = record.defaults | data
    fields = {}
    # A comprehension would add a stack frame per level, and deep trees would hit the recursion limit.
    for name, field in record.fields.items():
        value = data[name]
        fields[name] = value if field is DOUBLE and type(value) is float else _part(field, value, name)
    return fields


def _union(union: Union, data: Any) -> Any:
    if isinstance(data, dict) and len(data) == 1:
        ((tag, bare),) = data.items()
        for branch in union.branches:
            if tag == branch.tag or (tag == branch.tag.rpartition(".")[2] and _is_only(union, tag)):
                return into_union(union, branch, _decode(branch, bare))
    if data is not None and len(union.besides_null) == 1:
        return _decode(union.besides_null[0], data)
    readings = {}
    for branch in union.branches:
        try:
            if not (isinstance(data, str) and branch in NUMBERS):
                readings[branch] = _decode(branch, data)
        except _Misfit:
            continue
    if not readings:
        raise _misfit(union, data)
    preferred = _WHOLE_FIRST if isinstance(data, int) else _WHOLE_FIRST[2:] + _WHOLE_FIRST[:2]
    chosen = [each for each in preferred if each in readings][:1] or list(readings)
    if len(chosen) > 1:
        options = " or ".join(f'{{"{each.tag}": ...}}' for each in chosen)
        raise _Misfit(f"{preview(data)} fits several branches of {union}; write {options}")
    return into_union(union, chosen[0], readings[chosen[0]])


def _is_only(union: Union, short_name: str) -> bool:
    """Whether only one branch has this short name. The Titus engine writes tags without a namespace."""
    return sum(branch.tag.rpartition(".")[2] == short_name for branch in union.branches) == 1
