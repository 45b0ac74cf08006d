"""Avro's sort order, which PFA's comparisons follow. NaN equals itself and is above every other number."""

import functools
from typing import Any

from haizen.core.errors import SetupError
from haizen.runtime.rows.pfa.types import (
    BOOLEAN,
    DOUBLE,
    FLOAT,
    INT,
    LONG,
    NULL,
    STRING,
    ArrayOf,
    Enum,
    MapOf,
    Record,
    Type,
    Union,
)
from haizen.runtime.rows.pfa.values import Convert, branch_and_value, unchanged


def _opposite_order(first: Any, second: Any) -> int:
    return int(first < second) - int(first > second)


_descending = functools.cmp_to_key(_opposite_order)


def equality_key(type_: Type) -> Convert:
    """Two values are equal if their keys are."""
    if type_ in (BOOLEAN, INT, LONG, STRING):
        return unchanged
    return _number_key if type_ in (FLOAT, DOUBLE) else functools.partial(_key, type_)


def sort_key(type_: Type) -> Convert:
    if _holds_a_map(type_, set()):
        raise SetupError(f"values of the type {type_} have no order, because Avro gives maps none")
    return equality_key(type_)


def _number_key(number: float) -> tuple[bool, float]:
    return (False, number) if number == number else (True, 0)


def _key(type_: Type, value: Any) -> Any:
    if isinstance(type_, Union):
        branch, bare = branch_and_value(type_, value)
        return type_.branches.index(branch), _key(branch, bare)
    if isinstance(type_, Record):
        keys = ((type_.orders[name], _key(field, value[name])) for name, field in type_.fields.items())
        return [
            _descending(key) if order == "descending" else key for order, key in keys if order != "ignore"
        ]
    if isinstance(type_, ArrayOf):
        return [_key(type_.items, item) for item in value]
    if isinstance(type_, MapOf):
        return {name: _key(type_.items, item) for name, item in value.items()}
    if isinstance(type_, Enum):
        return type_.symbols.index(value)
    return 0 if type_ is NULL else _number_key(value) if type_ in (FLOAT, DOUBLE) else value


def _holds_a_map(type_: Type, seen: set[Type]) -> bool:
    if type_ in seen:
        return False
    seen.add(type_)
    parts: tuple[Type, ...] = ()
    if isinstance(type_, Record):
        parts = tuple(field for name, field in type_.fields.items() if type_.orders[name] != "ignore")
    elif isinstance(type_, Union):
        parts = type_.branches
    elif isinstance(type_, ArrayOf):
        parts = (type_.items,)
    return isinstance(type_, MapOf) or any(_holds_a_map(part, seen) for part in parts)
