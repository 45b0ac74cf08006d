"""Forms that reach into arrays, maps, records, cells and pools."""

from typing import Any

from haizen.core.errors import SetupError
from haizen.runtime.rows.pfa.schemas import member
from haizen.runtime.rows.pfa.scope import Expression, Forms, Frame, Run, Scope
from haizen.runtime.rows.pfa.types import LONG, STRING, ArrayOf, Function, MapOf, Record, Type
from haizen.runtime.rows.pfa.values import Failure
from haizen.serialization.text import preview


def dotted(text: str, scope: Scope) -> Expression:
    """A symbol, or the short form of attr: "input.rows.0.age"."""
    name, *steps = text.split(".")
    found = scope.read(name)
    for step in steps:
        is_index = isinstance(found.type, ArrayOf) and step.isdecimal() and len(step) < 11
        found = _follow(found, [int(step) if is_index else [step]], scope)
    return found


def _steps(type_: Type, path: list[Any], scope: Scope) -> tuple[Type, list[Run]]:
    """The type at the end of the path, and each step's index or key."""
    keys = []
    for step in path:
        key = scope.value(step)
        if isinstance(type_, Record):
            if key.type is not STRING or not (
                isinstance(step, list) or (isinstance(step, dict) and "string" in step)
            ):
                raise SetupError(f"a field of {type_} must be named by a literal string, not {preview(step)}")
            if (name := key.run({})) not in type_.fields:
                raise SetupError(
                    f"the record {type_} has no field {name!r}; it has {', '.join(type_.fields)}"
                )
            keys.append(key.run)
            type_ = type_.fields[name]
        elif isinstance(type_, ArrayOf | MapOf):
            keys.append(key.promoted(LONG if isinstance(type_, ArrayOf) else STRING, f"an index of {type_}"))
            type_ = type_.items
        else:
            raise SetupError(f"a path leads into a value of the type {type_}, which has no parts")
    return type_, keys


def _part(whole: Any, key: int | str) -> Any:
    if isinstance(key, str):
        if key not in whole:
            raise Failure(f"map key not found: {preview(key)}")
    elif not 0 <= key < len(whole):
        raise Failure(f"array index not found: {key}")
    return whole[key]


def _follow(start: Expression, path: list[Any], scope: Scope) -> Expression:
    type_, keys = _steps(start.type, path, scope)
    whole = start.run

    def run(frame: Frame) -> Any:
        value = whole(frame)
        for key in keys:
            value = _part(value, key(frame))
        return value

    return Expression(type_, run)


def _path_of(node: dict[str, Any], form: str) -> list[Any]:
    if not (path := member(node, "path", list, form)):
        raise SetupError(f"the path of {form} is empty")
    return list(path)


def _attr_to(node: dict[str, Any], scope: Scope) -> Expression:
    start, given = scope.value(node["attr"]), scope.argument(node["to"])
    type_, keys = _steps(start.type, _path_of(node, "attr"), scope)
    is_function = isinstance(given.type, Function)
    new = given.promoted(Function((type_,), type_) if is_function else type_, "'to' of attr")

    def replaced(whole: Any, path: list[int | str], frame: Frame) -> Any:
        if not path:
            return new(frame)(whole) if is_function else new(frame)
        copy = whole.copy()
        copy[path[0]] = replaced(_part(whole, path[0]), path[1:], frame)
        return copy

    return Expression(
        start.type, lambda frame: replaced(start.run(frame), [key(frame) for key in keys], frame)
    )


def _stored(node: dict[str, Any], kind: str, known: dict[str, Expression]) -> Expression:
    if (name := member(node, kind, str, "a special form")) not in known:
        raise SetupError(f"the {kind} {name!r} is not defined")
    return known[name]


def _cell(node: dict[str, Any], scope: Scope) -> Expression:
    cell = _stored(node, "cell", scope.program.cells)
    return _follow(cell, member(node, "path", list, "a cell"), scope) if "path" in node else cell


def _pool(node: dict[str, Any], scope: Scope) -> Expression:
    return _follow(_stored(node, "pool", scope.program.pools), _path_of(node, "a pool"), scope)


FORMS: Forms = {
    "attr path": lambda node, scope: _follow(scope.value(node["attr"]), _path_of(node, "attr"), scope),
    "attr path to": _attr_to,
    "cell path?": _cell,
    "pool path": _pool,
}
