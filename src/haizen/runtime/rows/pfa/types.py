"""Avro's types, and PFA's rules for which accepts which."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from haizen.core.errors import SetupError


class Type:
    @property
    def tag(self) -> str:
        """The name that marks this type as a union's branch in JSON."""
        return str(self)

    @property
    def is_pattern(self) -> bool:
        """Whether this is a pattern in a library signature, which more than one type can fit."""
        return False


@dataclass(frozen=True, eq=False)
class Named(Type):
    """A primitive, or the base of the types that a document names. There is one object for each name."""

    name: str

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False)
class Enum(Named):
    symbols: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Fixed(Named):
    size: int


@dataclass(frozen=True, eq=False)
class Record(Named):
    fields: dict[str, Type] = field(default_factory=dict)
    defaults: dict[str, Any] = field(default_factory=dict)  # The defaults are undecoded JSON.
    orders: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Collection(Type):
    items: Type

    @property
    def is_pattern(self) -> bool:
        return self.items.is_pattern

    def __str__(self) -> str:
        return f"{self.tag} of {self.items}"


class ArrayOf(Collection):
    tag = "array"


class MapOf(Collection):
    tag = "map"


@dataclass(frozen=True)
class Union(Type):
    branches: tuple[Type, ...]

    @cached_property
    def besides_null(self) -> tuple[Type, ...]:
        return tuple(branch for branch in self.branches if branch is not NULL)

    def __str__(self) -> str:
        return f"[{', '.join(map(str, self.branches))}]"


@dataclass(frozen=True)
class Function(Type):
    parameters: tuple[Type, ...]
    gives: Type
    is_pattern = True

    def __str__(self) -> str:
        return f"function ({', '.join(map(str, self.parameters))}) -> {self.gives}"


NULL, BOOLEAN, STRING, BYTES = map(Named, ("null", "boolean", "string", "bytes"))
INT, LONG, FLOAT, DOUBLE = map(Named, ("int", "long", "float", "double"))
NUMBERS: tuple[Type, ...] = (INT, LONG, FLOAT, DOUBLE)  # Each accepts those before it.
PRIMITIVES = {str(each): each for each in (NULL, BOOLEAN, STRING, BYTES, *NUMBERS)}
NEVER = Named("an error")  # The type of an expression that always fails, and so fits anywhere.


def branches_of(type_: Type) -> tuple[Type, ...]:
    return type_.branches if isinstance(type_, Union) else (type_,)


def union_of(branches: Iterable[Type]) -> Type:
    distinct = tuple(dict.fromkeys(branches))
    return distinct[0] if len(distinct) == 1 else Union(distinct)


def without_null(type_: Type) -> Type:
    return union_of(type_.besides_null) if isinstance(type_, Union) and type_.besides_null else type_


def accepts(expected: Type, actual: Type) -> bool:
    if expected == actual or actual is NEVER:
        return True
    if isinstance(actual, Union):
        return all(accepts(expected, branch) for branch in actual.branches)
    if isinstance(expected, Union):
        return any(accepts(branch, actual) for branch in expected.branches)
    if isinstance(expected, Collection) and isinstance(actual, Collection):
        return expected.tag == actual.tag and accepts(expected.items, actual.items)
    if isinstance(expected, Function) and isinstance(actual, Function):
        fits = len(expected.parameters) == len(actual.parameters) and accepts(expected.gives, actual.gives)
        return fits and all(map(accepts, actual.parameters, expected.parameters))
    return expected in NUMBERS and actual in NUMBERS[: NUMBERS.index(expected)]


def supertype(types: Iterable[Type]) -> Type:
    """The narrowest type that accepts them all."""
    distinct = [each for each in dict.fromkeys(types) if each is not NEVER]
    if len(distinct) < 2:
        return distinct[0] if distinct else NEVER
    if any(isinstance(each, Enum | Fixed | Function) for each in distinct):
        raise SetupError(f"no one type holds {' and '.join(map(str, distinct))}")
    families: dict[str, list[Type]] = {}
    for branch in (branch for each in distinct for branch in branches_of(each)):
        families.setdefault("double" if branch in NUMBERS else branch.tag, []).append(branch)
    return union_of(map(_widest, families.values()))


def _widest(family: list[Type]) -> Type:
    if collections := [each for each in family if isinstance(each, Collection)]:
        return type(collections[0])(supertype(each.items for each in collections))
    return max(family, key=NUMBERS.index) if family[0] in NUMBERS else family[0]
