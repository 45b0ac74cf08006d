"""Generic signatures, and choosing the one that fits a call's arguments."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from haizen.core.errors import SetupError
from haizen.runtime.rows.pfa.types import (
    DOUBLE,
    NEVER,
    NULL,
    NUMBERS,
    ArrayOf,
    Collection,
    Enum,
    Function,
    Record,
    Type,
    accepts,
    branches_of,
    supertype,
    union_of,
)
from haizen.runtime.rows.pfa.values import Convert, converter

Compute = Callable[..., Any]


class Pattern(Type):
    is_pattern = True


@dataclass(frozen=True)
class Wildcard(Pattern):
    """A type variable. All arguments that share its label are promoted to one type."""

    label: str
    among: tuple[Type, ...] = ()

    def __str__(self) -> str:
        return " or ".join(map(str, self.among)) or self.label


@dataclass(frozen=True)
class AnyEnum(Pattern):
    fields_of: Wildcard | None = None  # A record whose field names must be its symbols.

    def __str__(self) -> str:
        return f"enum of the fields of {self.fields_of}, in order" if self.fields_of else "enum"


@dataclass(frozen=True, eq=False)
class RecordWith(Pattern):
    name: Wildcard
    fields: dict[str, Type] = field(default_factory=dict)

    def __str__(self) -> str:
        fields = ", ".join(f"{name}: {type_}" for name, type_ in self.fields.items())
        return f"record {self.name}" + f" with {{{fields}}}" * bool(fields)


@dataclass(frozen=True)
class Either(Pattern):
    """A union of a known type and whatever else it holds."""

    known: Type
    rest: Wildcard

    def __str__(self) -> str:
        return f"[{self.known}, {self.rest}]"


A, B, C, D, S, T, V, Z = map(Wildcard, "ABCDSTVZ")
A_NUMBER = Wildcard("A", NUMBERS)
VECTOR = ArrayOf(DOUBLE)


def nullable(rest: Wildcard) -> Either:
    return Either(NULL, rest)


def function(*parameters: Type, gives: Type) -> Function:
    return Function(parameters, gives)


@dataclass
class Match:
    """What a signature's patterns turned out to be in one call."""

    labels: dict[str, Type] = field(default_factory=dict)
    enum: Enum = field(init=False)
    # Each function reads one field of a record, and promotes it.
    fields: dict[str, Convert] = field(default_factory=dict)

    def __getitem__(self, wildcard: Wildcard) -> Type:
        return self.labels[wildcard.label]


class Specialised(NamedTuple):
    """Wraps a library function whose code depends on its argument types. `make` returns that code."""

    make: Callable[[Match], Compute]


class Lazy(NamedTuple):
    """A short-circuit operator, which skips its second argument when the first decides the result."""

    is_decided: Callable[[Any], bool]
    combine: Compute


@dataclass(frozen=True)
class Signature:
    parameters: dict[str, Type]
    gives: Type
    compute: Compute | Specialised | Lazy


LIBRARY: dict[str, list[Signature]] = {}


def define(name: str, compute: Compute | Specialised | Lazy, gives: Type, /, **parameters: Type) -> None:
    """A name's signatures are tried in the order of their definition."""
    LIBRARY.setdefault(name, []).append(Signature(parameters, gives, compute))


class _Mismatch(Exception):
    pass


def resolve(
    name: str, signatures: list[Signature], given: Sequence[Type]
) -> tuple[list[Type], Type, Compute | Lazy]:
    """The types that the arguments are promoted to, the result's type, and the code."""
    for signature in signatures:
        if len(signature.parameters) != len(given):
            continue
        match, pairs = Match(), list(zip(signature.parameters.values(), given, strict=True))
        try:
            for pattern, actual in pairs:
                _bind(pattern, actual, match)
            parameters = [_checked(pattern, actual, match) for pattern, actual in pairs]
            gives = _filled(signature.gives, match)
        except _Mismatch:
            continue
        compute = signature.compute
        return parameters, gives, compute.make(match) if isinstance(compute, Specialised) else compute
    expected = " or ".join(f"({', '.join(map(str, each.parameters.values()))})" for each in signatures)
    raise SetupError(f"{name} takes {expected}, but is given ({', '.join(map(str, given))})")


def _bind(pattern: Type, actual: Type, match: Match) -> None:
    if isinstance(pattern, Wildcard):
        try:
            match.labels[pattern.label] = supertype([match.labels.get(pattern.label, NEVER), actual])
        except SetupError:
            raise _Mismatch from None
    elif isinstance(pattern, Collection) and isinstance(actual, Collection):
        _bind(pattern.items, actual.items, match)
    elif isinstance(pattern, Function) and isinstance(actual, Function):
        for inner, given in zip(
            (pattern.gives, *pattern.parameters), (actual.gives, *actual.parameters), strict=False
        ):
            _bind(inner, given, match)
    elif isinstance(pattern, Either):
        known = _filled(pattern.known, match)
        if rest := [branch for branch in branches_of(actual) if branch != known]:
            _bind(pattern.rest, union_of(rest), match)
    elif isinstance(pattern, RecordWith):
        if not isinstance(actual, Record) or not pattern.fields.keys() <= actual.fields.keys():
            raise _Mismatch
        _bind(pattern.name, actual, match)
        for name, inner in pattern.fields.items():
            _bind(inner, actual.fields[name], match)
    elif isinstance(pattern, AnyEnum):
        record = match[pattern.fields_of] if pattern.fields_of else None
        if not isinstance(actual, Enum) or (
            isinstance(record, Record) and tuple(record.fields) != actual.symbols
        ):
            raise _Mismatch
        match.enum = actual
    elif pattern.is_pattern:
        raise _Mismatch


def _filled(pattern: Type, match: Match) -> Type:
    if isinstance(pattern, Wildcard):
        type_ = match.labels.get(pattern.label)
        if type_ is None or isinstance(type_, Function) or (pattern.among and type_ not in pattern.among):
            raise _Mismatch
        return type_
    if isinstance(pattern, Collection):
        return type(pattern)(_filled(pattern.items, match))
    if isinstance(pattern, Function):
        return Function(
            tuple(_filled(each, match) for each in pattern.parameters), _filled(pattern.gives, match)
        )
    if isinstance(pattern, Either):
        return union_of([_filled(pattern.known, match), *branches_of(_filled(pattern.rest, match))])
    if isinstance(pattern, RecordWith):
        if not isinstance(record := match[pattern.name], Record):
            raise _Mismatch
        for name, inner in pattern.fields.items():
            convert = converter(record.fields[name], _checked(inner, record.fields[name], match))
            match.fields[name] = _reader(name, convert)
        return record
    return match.enum if isinstance(pattern, AnyEnum) else pattern


def _checked(pattern: Type, actual: Type, match: Match) -> Type:
    if not accepts(expected := _filled(pattern, match), actual):
        raise _Mismatch
    return expected


def _reader(name: str, convert: Convert) -> Convert:
    return lambda record: convert(record[name])
