"""Values at run time, and their promotion from one type to another.

A value is never changed in place. Records and maps are dicts; enums and bytes are strings. A union's
value is None or bare, unless the union has several branches besides null: then it is None or `Tagged`.
"""

import functools
import math
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

from haizen.core.errors import ModelError
from haizen.runtime.rows.pfa.types import (
    DOUBLE,
    FLOAT,
    INT,
    LONG,
    NEVER,
    NULL,
    ArrayOf,
    Collection,
    Function,
    Type,
    Union,
    accepts,
)

Convert = Callable[[Any], Any]

RANGES: dict[Type, range] = {INT: range(-(2**31), 2**31), LONG: range(-(2**63), 2**63)}
MAX_LENGTH = 10_000_000
_SINGLE = struct.Struct("<f")


class Failure(Exception):
    """One of PFA's own runtime errors, which the `try` form catches."""

    function = ""


class Tagged(NamedTuple):
    branch: Type
    value: Any


def unchanged(value: Any) -> Any:
    return value


def to_single(number: float) -> float:
    try:
        return float(_SINGLE.unpack(_SINGLE.pack(number))[0])
    except OverflowError:
        return math.copysign(math.inf, number)


def fitted_to(type_: Type) -> Convert:
    """Returns the function that fits an arithmetic result to a type.

    An integer must be in range, and a PFA float is rounded to 32 bits.
    """
    if type_ not in RANGES:
        return to_single if type_ is FLOAT else float
    allowed = RANGES[type_]

    def checked(number: int) -> int:
        if not allowed.start <= number < allowed.stop:
            raise Failure(f"{type_} overflow")
        return number

    return checked


def check_length(length: int) -> None:
    if length > MAX_LENGTH:
        raise ModelError(f"the PFA document built a string or an array longer than {MAX_LENGTH:,}")


def into_union(union: Union, branch: Type, value: Any) -> Any:
    return Tagged(branch, value) if value is not None and len(union.besides_null) > 1 else value


def branch_and_value(type_: Type, value: Any) -> tuple[Type, Any]:
    if not isinstance(type_, Union):
        return type_, value
    if value is None:
        return NULL, None
    return value if len(type_.besides_null) > 1 else (type_.besides_null[0], value)


@functools.cache
def converter(actual: Type, expected: Type) -> Convert:
    """Returns the function that promotes a value of type `actual`. `expected` must accept `actual`."""
    if actual == expected or actual is NEVER:
        return unchanged
    if isinstance(actual, Union):
        converters = {branch: converter(branch, expected) for branch in actual.branches}

        def by_branch(value: Any) -> Any:
            branch, bare = branch_and_value(actual, value)
            return converters[branch](bare)

        return by_branch
    if isinstance(expected, Union):
        branch = next(
            each
            for each in (actual, *expected.branches)
            if each in expected.branches and accepts(each, actual)
        )
        convert = converter(actual, branch)
        if len(expected.besides_null) < 2:
            return convert
        return lambda value: into_union(expected, branch, convert(value))
    if isinstance(actual, Collection) and isinstance(expected, Collection):
        if (convert := converter(actual.items, expected.items)) is unchanged:
            return unchanged
        if isinstance(actual, ArrayOf):
            return lambda items: [convert(item) for item in items]
        return lambda items: {key: convert(item) for key, item in items.items()}
    if isinstance(actual, Function) and isinstance(expected, Function):
        return _function_converter(actual, expected)
    return to_single if expected is FLOAT else float if expected is DOUBLE else unchanged


def _function_converter(actual: Function, expected: Function) -> Convert:
    before = list(map(converter, expected.parameters, actual.parameters))
    after = converter(actual.gives, expected.gives)

    def adapted(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *given: after(
            function(*[each(value) for each, value in zip(before, given, strict=True)])
        )

    return adapted
