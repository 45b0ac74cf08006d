"""Forms that make values and bind them to symbols."""

from typing import Any

from haizen.core.errors import SetupError
from haizen.runtime.rows.pfa.avro_json import decode
from haizen.runtime.rows.pfa.schemas import member
from haizen.runtime.rows.pfa.scope import Expression, Forms, Frame, Run, Scope, constant
from haizen.runtime.rows.pfa.types import (
    BOOLEAN,
    BYTES,
    DOUBLE,
    INT,
    LONG,
    NULL,
    PRIMITIVES,
    STRING,
    ArrayOf,
    MapOf,
    Record,
)
from haizen.runtime.rows.pfa.values import RANGES
from haizen.serialization.text import decode_base64, preview


def bare_literal(node: Any) -> Expression:
    if node is None or isinstance(node, bool):
        return constant(NULL if node is None else BOOLEAN, node)
    if isinstance(node, int | float):
        type_ = DOUBLE if isinstance(node, float) else INT if node in RANGES[INT] else LONG
        return constant(type_, decode(type_, node, "a literal"))
    if isinstance(node, list) and len(node) == 1 and isinstance(node[0], str):
        return constant(STRING, node[0])
    raise SetupError(f"expected one expression, got {preview(node)}")


def _primitive(node: dict[str, Any], scope: Scope) -> Expression:
    ((name, value),) = node.items()
    return constant(PRIMITIVES[name], decode(PRIMITIVES[name], value, "a literal"))


def _base64(node: dict[str, Any], scope: Scope) -> Expression:
    return constant(BYTES, decode_base64(member(node, "base64", str, "a literal")).decode("latin-1"))


def _typed_literal(node: dict[str, Any], scope: Scope) -> Expression:
    type_ = scope.program.schemas.parse(node["type"])
    return constant(type_, decode(type_, node["value"], "a literal's value"))


def _new(node: dict[str, Any], scope: Scope) -> Expression:
    type_ = scope.program.schemas.parse(node["type"])
    if isinstance(type_, ArrayOf):
        given = member(node, "new", list, "a new array")
        items = [scope.value(item).promoted(type_.items, "an item of a new array") for item in given]
        return Expression(type_, lambda frame: [run(frame) for run in items])
    if not isinstance(type_, MapOf | Record):
        raise SetupError(f"new makes an array, a map or a record, not {type_}")
    given = member(node, "new", dict, f"a new {type_}")
    fields = type_.fields if isinstance(type_, Record) else dict.fromkeys(given, type_.items)
    if odd := sorted(fields.keys() ^ given.keys()):
        raise SetupError(f"a new {type_} {'lacks the' if odd[0] in fields else 'has no'} field {odd[0]!r}")
    runs = [
        (name, scope.value(given[name]).promoted(field, f"{name!r} of a new {type_}"))
        for name, field in fields.items()
    ]
    return Expression(type_, lambda frame: {name: run(frame) for name, run in runs})


def _upcast(node: dict[str, Any], scope: Scope) -> Expression:
    type_ = scope.program.schemas.parse(node["as"])
    return Expression(type_, scope.value(node["upcast"]).promoted(type_, "the value of an upcast"))


def let(node: dict[str, Any], scope: Scope, key: str = "let") -> Expression:
    values = {name: scope.value(each) for name, each in member(node, key, dict, "a special form").items()}
    return _assignment({scope.declare(name, value.type): value.run for name, value in values.items()})


def set_(node: dict[str, Any], scope: Scope, key: str = "set") -> Expression:
    runs = {}
    for name, value in member(node, key, dict, "a special form").items():
        slot, type_ = scope.writable(name)
        runs[slot] = scope.value(value).promoted(type_, f"the new value of {name!r}")
    return _assignment(runs)


def _assignment(runs: dict[int, Run]) -> Expression:
    """Every value is computed before any symbol changes."""
    return Expression(NULL, lambda frame: frame.update([(slot, run(frame)) for slot, run in runs.items()]))


def _log(node: dict[str, Any], scope: Scope) -> Expression:
    """Compiles PFA's `log`. Its values are computed, since that may fail, but nothing is printed."""
    runs = [
        scope.value(each).run for each in (node["log"] if isinstance(node["log"], list) else [node["log"]])
    ]

    def run_all(frame: Frame) -> None:
        for run in runs:
            run(frame)

    return Expression(NULL, run_all)


FORMS: Forms = {
    **dict.fromkeys(("int", "long", "float", "double", "string"), _primitive),
    "base64": _base64,
    "type value": _typed_literal,
    "new type": _new,
    "upcast as": _upcast,
    "let": let,
    "set": set_,
    "do": lambda node, scope: scope.block(node["do"]),
    "doc": lambda node, scope: constant(NULL, None),
    "log namespace?": _log,
}
