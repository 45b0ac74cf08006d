"""Forms that choose what runs next."""

from typing import Any

from haizen.core.errors import SetupError
from haizen.runtime.rows.pfa.schemas import member
from haizen.runtime.rows.pfa.scope import Expression, Forms, Frame, Run, Scope, constant
from haizen.runtime.rows.pfa.types import (
    BOOLEAN,
    NEVER,
    NULL,
    Type,
    accepts,
    branches_of,
    supertype,
    union_of,
    without_null,
)
from haizen.runtime.rows.pfa.values import Convert, Failure, branch_and_value, converter
from haizen.serialization.text import preview


def condition(node: Any, scope: Scope) -> Run:
    return scope.value(node).promoted(BOOLEAN, "a condition")


def _joined(outcomes: list[Expression], gives_a_value: bool) -> tuple[Type, list[Run]]:
    """Promotes the outcomes to one type. That type is null if the form does not cover every case."""
    if not gives_a_value:
        return NULL, [_without_value(outcome.run) for outcome in outcomes]
    type_ = supertype(outcome.type for outcome in outcomes)
    return type_, [outcome.promoted(type_, "a branch") for outcome in outcomes]


def _without_value(run: Run) -> Run:
    def dropped(frame: Frame) -> None:
        run(frame)

    return dropped


def _otherwise(node: dict[str, Any], scope: Scope) -> Expression:
    return scope.block(node["else"]) if "else" in node else constant(NULL, None)


def _first_that_holds(cases: list[Any], node: dict[str, Any], scope: Scope) -> Expression:
    tests = [condition(case["if"], scope) for case in cases]
    outcomes = [*(scope.block(case["then"]) for case in cases), _otherwise(node, scope)]
    type_, (*runs, otherwise) = _joined(outcomes, "else" in node)
    pairs = list(zip(tests, runs, strict=True))

    def run(frame: Frame) -> Any:
        for test, then in pairs:
            if test(frame):
                return then(frame)
        return otherwise(frame)

    return Expression(type_, run)


def _cond(node: dict[str, Any], scope: Scope) -> Expression:
    cases = member(node, "cond", list, "a special form")
    if not cases or not all(isinstance(case, dict) and case.keys() == {"if", "then"} for case in cases):
        raise SetupError("cond needs a list of objects, each with just 'if' and 'then'")
    return _first_that_holds(cases, node, scope)


def _if_not_null(node: dict[str, Any], scope: Scope) -> Expression:
    inner, runs = scope.inner(), {}
    for name, given in member(node, "ifnotnull", dict, "a special form").items():
        value = scope.value(given)
        if value.type is NULL or NULL not in branches_of(value.type):
            raise SetupError(f"{name!r} of ifnotnull must be a union with null, but is {value.type}")
        runs[inner.declare(name, without_null(value.type), may_shadow=True)] = value.run
    type_, (then, otherwise) = _joined([inner.block(node["then"]), _otherwise(node, scope)], "else" in node)

    def run(frame: Frame) -> Any:
        frame.update([(slot, value(frame)) for slot, value in runs.items()])
        return otherwise(frame) if any(frame[slot] is None for slot in runs) else then(frame)

    return Expression(type_, run)


def _cast(node: dict[str, Any], scope: Scope) -> Expression:
    value, is_partial = scope.value(node["cast"]), "partial" in node and member(node, "partial", bool, "cast")
    types, slots, outcomes = [], [], []
    for case in member(node, "cases", list, "cast"):
        types.append(scope.program.schemas.parse(member(case, "as", object, "a case")))
        if not accepts(value.type, types[-1]):
            raise SetupError(f"a value of the type {value.type} cannot be cast as {types[-1]}")
        inner = scope.inner()
        slots.append(inner.declare(member(case, "named", str, "a case"), types[-1], may_shadow=True))
        outcomes.append(inner.block(member(case, "do", object, "a case")))
    type_, runs = _joined(outcomes, not is_partial)
    chosen: dict[Type, tuple[int, Convert, Run]] = {}
    for branch in branches_of(value.type):
        exact = [case for case, each in enumerate(types) if branch in branches_of(each)]
        if fitting := exact or [case for case, each in enumerate(types) if accepts(each, branch)]:
            chosen[branch] = slots[fitting[0]], converter(branch, types[fitting[0]]), runs[fitting[0]]
        elif not is_partial:
            raise SetupError(f"a cast of {value.type} has no case for {branch}, and is not partial")

    def run(frame: Frame) -> Any:
        branch, bare = branch_and_value(value.type, value.run(frame))
        if branch not in chosen:
            return None
        slot, convert, then = chosen[branch]
        frame[slot] = convert(bare)
        return then(frame)

    return Expression(type_, run)


def _error(node: dict[str, Any], scope: Scope) -> Expression:
    message = member(node, "error", str, "a special form")
    message += f" (code {preview(node['code'])})" if "code" in node else ""

    def run(frame: Frame) -> None:
        raise Failure(message)

    return Expression(NEVER, run)


def _try(node: dict[str, Any], scope: Scope) -> Expression:
    body = scope.block(node["try"])
    type_ = NULL if body.type is NEVER else union_of([*branches_of(body.type), NULL])
    attempt = body.promoted(type_, "the body of try")

    def run(frame: Frame) -> Any:
        try:
            return attempt(frame)
        except Failure:
            return None

    return Expression(type_, run)


FORMS: Forms = {
    "if then else?": lambda node, scope: _first_that_holds([node], node, scope),
    "cond else?": _cond,
    "ifnotnull then else?": _if_not_null,
    "cast cases partial?": _cast,
    "error code?": _error,
    "try": _try,
}
