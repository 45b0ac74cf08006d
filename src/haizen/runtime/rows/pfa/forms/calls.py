"""Calls, and the forms that give a function to another."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from haizen.core.errors import SetupError
from haizen.runtime.rows.pfa.library import signatures_of
from haizen.runtime.rows.pfa.library.signatures import Lazy, resolve
from haizen.runtime.rows.pfa.schemas import Schemas, member
from haizen.runtime.rows.pfa.scope import Expression, Forms, Frame, Scope, UserFunction
from haizen.runtime.rows.pfa.types import Enum, Function, Type, supertype
from haizen.runtime.rows.pfa.values import Failure


def declared(node: Any, schemas: Schemas) -> UserFunction:
    """A function's parameters and type, without its body."""
    parameters = member(node, "params", list, "a function")
    if not all(isinstance(each, dict) and len(each) == 1 for each in parameters):
        raise SetupError("each of a function's params must be an object of one name and its type")
    pairs = [next(iter(each.items())) for each in parameters]
    gives = schemas.parse(member(node, "ret", object, "a function"))
    types = tuple(schemas.parse(schema) for _, schema in pairs)
    return UserFunction(tuple(name for name, _ in pairs), Function(types, gives))


def define(function: UserFunction, node: Any, scope: Scope) -> list[int]:
    """Compiles the function's body, and returns the slots of its parameters."""
    pairs = zip(function.names, function.type.parameters, strict=True)
    slots = [scope.declare(name, type_, may_shadow=True) for name, type_ in pairs]
    body = scope.block(member(node, "do", object, "a function"))
    function.body = body.promoted(function.type.gives, "a function's result")
    return slots


def call(name: str, nodes: list[Any], scope: Scope) -> Expression:
    _look_up(name, scope)  # An unknown function is reported before any fault in its arguments.
    return _applied(name, [scope.argument(node) for node in nodes], scope)


def _look_up(name: str, scope: Scope) -> list[dict[str, Type]]:
    """Returns the parameters of each signature of the named function."""
    if not name.startswith("u."):
        return [signature.parameters for signature in signatures_of(name)]
    if (function := scope.program.functions.get(name)) is None:
        raise SetupError(f"the function {name} is not defined")
    return [dict(zip(function.names, function.type.parameters, strict=True))]


def _applied(name: str, arguments: Sequence[Expression], scope: Scope) -> Expression:
    if name.startswith("u."):
        return _user_call(name, arguments, scope)
    parameters, gives, compute = resolve(name, signatures_of(name), [each.type for each in arguments])
    runs = [each.promoted(type_, name) for each, type_ in zip(arguments, parameters, strict=True)]
    if isinstance(compute, Lazy):
        (first, second), (is_decided, combine) = runs, compute
        return Expression(
            gives, lambda frame: x if is_decided(x := first(frame)) else combine(x, second(frame))
        )

    def run(frame: Frame) -> Any:
        values = [each(frame) for each in runs]
        try:
            return compute(*values)
        except Failure as failure:
            failure.function = failure.function or name
            raise

    return Expression(gives, run)


def _user_call(name: str, arguments: Sequence[Expression], scope: Scope) -> Expression:
    (parameters,), function = _look_up(name, scope), scope.program.functions[name]
    if len(arguments) != len(function.names):
        raise SetupError(f"{name} takes {len(function.names)} arguments, but is given {len(arguments)}")
    runs = [
        each.promoted(type_, f"the argument {parameter!r} of {name}")
        for each, (parameter, type_) in zip(arguments, parameters.items(), strict=False)
    ]
    return Expression(
        function.type.gives, lambda frame: function.call(frame[0], *[each(frame) for each in runs])
    )


def _closure(type_: Function, slots: list[int], body: Callable[[Frame], Any]) -> Expression:
    """Makes a closure. It can neither recurse nor outlive its frame, so its parameters live in that frame."""

    def invoke(frame: Frame, *arguments: Any) -> Any:
        frame[0].spend()
        frame.update(zip(slots, arguments, strict=True))
        return body(frame)

    return Expression(type_, lambda frame: functools.partial(invoke, frame))


def _anonymous(node: dict[str, Any], scope: Scope) -> Expression:
    function = declared(node, scope.program.schemas)
    slots = define(function, node, scope.inner(is_sealed=True))
    return _closure(function.type, slots, function.body)


def _reference(node: dict[str, Any], scope: Scope) -> Expression:
    name = member(node, "fcn", str, "a special form")
    fill = member(node, "fill", dict, f"the reference to {name}") if "fill" in node else {}
    signatures = _look_up(name, scope)
    if len(signatures) > 1:
        raise SetupError(f"{name} has several signatures, so fcn cannot name it; wrap it in a function")
    (parameters,) = signatures
    if unknown := sorted(fill.keys() - parameters.keys()):
        raise SetupError(f"{name} has no parameter {unknown[0]!r} to fill; it has {', '.join(parameters)}")
    inner, free = scope.inner(), {key: type_ for key, type_ in parameters.items() if key not in fill}
    if any(type_.is_pattern for type_ in free.values()):
        raise SetupError(f"{name} is generic, so fcn cannot name it; wrap it in a function")
    slots = [inner.declare(key, type_, may_shadow=True) for key, type_ in free.items()]
    arguments = [scope.argument(fill[key]) if key in fill else inner.read(key) for key in parameters]
    body = _applied(name, arguments, scope)
    return _closure(Function(tuple(free.values()), body.type), slots, body.run)


def _chosen_by_an_enum(node: dict[str, Any], scope: Scope) -> Expression:
    choice = scope.value(node["call"])
    if not isinstance(choice.type, Enum):
        raise SetupError(f"call needs an enum whose symbols name functions, not {choice.type}")
    arguments = [scope.value(each) for each in member(node, "args", list, "call")]
    calls = {symbol: _user_call(f"u.{symbol}", arguments, scope) for symbol in choice.type.symbols}
    type_ = supertype(each.type for each in calls.values())
    runs = {symbol: each.promoted(type_, "a result") for symbol, each in calls.items()}
    return Expression(type_, lambda frame: runs[choice.run(frame)](frame))


FORMS: Forms = {"params ret do": _anonymous, "fcn fill?": _reference, "call args": _chosen_by_an_enum}
