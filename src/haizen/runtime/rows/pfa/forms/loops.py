"""Loop forms. Each iteration counts against the step budget."""

from typing import Any

from haizen.core.errors import SetupError
from haizen.runtime.rows.pfa.forms.branches import condition
from haizen.runtime.rows.pfa.forms.data import let, set_
from haizen.runtime.rows.pfa.scope import Expression, Forms, Frame, Run, Scope
from haizen.runtime.rows.pfa.types import NULL, STRING, ArrayOf, MapOf


def _repeated(before: list[Run], goes_on: Run, turn: list[Run]) -> Expression:
    def run(frame: Frame) -> None:
        for part in before:
            part(frame)
        while goes_on(frame):
            frame[0].spend()
            for part in turn:
                part(frame)

    return Expression(NULL, run)


def _while(node: dict[str, Any], scope: Scope) -> Expression:
    return _repeated([], condition(node["while"], scope), [scope.block(node["do"]).run])


def _until(node: dict[str, Any], scope: Scope) -> Expression:
    """Compiles `do ... until`, whose condition can see the symbols that the body declares."""
    scope, nodes = scope.inner(), node["do"] if isinstance(node["do"], list) else [node["do"]]
    body = [scope.program.compile(each, scope).run for each in nodes]
    is_done = condition(node["until"], scope)
    return _repeated(body, lambda frame: not is_done(frame), body)


def _for(node: dict[str, Any], scope: Scope) -> Expression:
    scope = scope.inner()
    start = let(node, scope, "for")
    turn = [scope.block(node["do"]).run, set_(node, scope, "step").run]
    return _repeated([start.run], condition(node["while"], scope), turn)


def _for_each(node: dict[str, Any], scope: Scope) -> Expression:
    array, inner = scope.value(node["in"]), scope.inner(is_sealed=node.get("seq") is False)
    if not isinstance(array.type, ArrayOf):
        raise SetupError(f"foreach needs an array, not {array.type}")
    slot, body = inner.declare(node["foreach"], array.type.items), inner.block(node["do"]).run

    def run(frame: Frame) -> None:
        for item in array.run(frame):
            frame[slot] = item
            frame[0].spend()
            body(frame)

    return Expression(NULL, run)


def _for_key(node: dict[str, Any], scope: Scope) -> Expression:
    pairs, inner = scope.value(node["in"]), scope.inner()
    if not isinstance(pairs.type, MapOf):
        raise SetupError(f"forkey needs a map, not {pairs.type}")
    key, value = inner.declare(node["forkey"], STRING), inner.declare(node["forval"], pairs.type.items)
    body = inner.block(node["do"]).run

    def run(frame: Frame) -> None:
        for pair in pairs.run(frame).items():
            frame[key], frame[value] = pair
            frame[0].spend()
            body(frame)

    return Expression(NULL, run)


FORMS: Forms = {
    "while do": _while,
    "do until": _until,
    "for while step do": _for,
    "foreach in do seq?": _for_each,
    "forkey forval in do": _for_key,
}
