"""PFA's decision tree functions, model.tree.*."""

import operator
from collections.abc import Callable
from typing import Any, cast

from haizen.runtime.rows.pfa.library.core import MAYBE
from haizen.runtime.rows.pfa.library.signatures import (
    AnyEnum,
    Compute,
    D,
    Either,
    Match,
    RecordWith,
    S,
    Specialised,
    T,
    V,
    define,
    function,
)
from haizen.runtime.rows.pfa.order import equality_key
from haizen.runtime.rows.pfa.types import (
    BOOLEAN,
    NUMBERS,
    STRING,
    ArrayOf,
    MapOf,
    Record,
    Type,
    accepts,
    branches_of,
    without_null,
)
from haizen.runtime.rows.pfa.values import Failure, branch_and_value, converter
from haizen.serialization.text import preview

_COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge, "==": operator.eq,
    "!=": operator.ne,
}  # fmt: skip
_CONSTANT = {"alwaysTrue": True, "alwaysFalse": False}
_OF_PRESENCE = {"isMissing": True, "notMissing": False}
_WAYS = {True: "pass", False: "fail", None: "missing"}


def _field_test(name: str, field: Type, values: Type) -> Callable[[Any, str, Any], bool]:
    """Compares one field of the datum with a node's value, whose type is `values`."""
    fits = accepts(values, field)
    promote, key = converter(field, values if fits else field), equality_key(values)

    def test(own: Any, sign: str, value: Any) -> bool:
        branch, bare = branch_and_value(values, value)
        if sign in ("in", "notIn"):
            if isinstance(branch, ArrayOf) and accepts(branch.items, field):
                return (converter(field, branch.items)(own) in bare) == (sign == "in")
        elif (compare := _COMPARISONS.get(sign)) is None:
            raise Failure(f"invalid comparison operator {preview(sign)}")
        elif (
            field in NUMBERS and branch in NUMBERS and (fits or values is branch)
        ) or field is branch is STRING:
            return compare(own, bare)
        elif fits and field not in (*NUMBERS, STRING) and not isinstance(branch, MapOf):
            return compare(key(promote(own)), key(value))
        raise Failure(f"bad value type: the field {name!r} is {field}, and its node's value is {values}")

    return test


def _node_test(match: Match, allows_missing: bool = False) -> Compute:
    tests = {
        name: _field_test(name, without_null(field) if allows_missing else field, match[V])
        for name, field in cast(Record, match[D]).fields.items()
    }
    sign_of = match.fields["operator"]

    def test(datum: dict[str, Any], node: dict[str, Any]) -> bool | None:
        own, sign = datum[node["field"]], sign_of(node)
        if own is None and allows_missing:
            return None
        if sign in _CONSTANT:
            return _CONSTANT[sign]
        if sign in _OF_PRESENCE and not allows_missing:
            return (own is None) == _OF_PRESENCE[sign]
        return tests[node["field"]](own, sign, node["value"])

    return test


def _walk(match: Match) -> Compute:
    tree = cast(Record, match[T])
    ways = {outcome: (name, tree.fields[name]) for outcome, name in _WAYS.items() if name in match.fields}
    leaves = {
        leaf: converter(leaf, match[S])
        for _, way in ways.values()
        for leaf in branches_of(way)
        if leaf is not tree
    }

    def walk(datum: Any, node: Any, test: Compute) -> Any:
        while True:
            name, way = ways[test(datum, node)]
            branch, node = branch_and_value(way, node[name])
            if branch is not tree:
                return leaves[branch](node)

    return walk


def _simple_tree(match: Match) -> Compute:
    walk, test = _walk(match), _node_test(match)
    return lambda datum, node: walk(datum, node, test)


def _compound(datum: Any, sign: str, nodes: list[Any], test: Compute) -> bool:
    outcomes = (test(datum, node) for node in nodes)
    if sign not in ("and", "or", "xor"):
        raise Failure(f"unrecognized logical operator {preview(sign)}")
    return sum(outcomes) % 2 == 1 if sign == "xor" else all(outcomes) if sign == "and" else any(outcomes)


def _surrogate(datum: Any, nodes: list[Any], test: Compute) -> Any:
    for node in nodes:
        if (outcome := test(datum, node)) is not None:
            return outcome
    raise Failure("no successful surrogate")


_DATUM, _NODES = RecordWith(D), ArrayOf(RecordWith(T))
_TESTED: dict[str, Type] = {"field": AnyEnum(D), "operator": STRING, "value": V}
_TWO_WAYS: dict[str, Type] = {"pass": Either(T, S), "fail": Either(T, S)}
_COMPARISON, _THREE_WAY_NODE = RecordWith(T, _TESTED), RecordWith(T, _TWO_WAYS | {"missing": Either(T, S)})
_TEST, _MISSING_TEST = function(D, T, gives=BOOLEAN), function(D, T, gives=MAYBE)
_missing_test = Specialised(lambda match: _node_test(match, allows_missing=True))

define("model.tree.simpleTest", Specialised(_node_test), BOOLEAN, datum=_DATUM, comparison=_COMPARISON)
define("model.tree.missingTest", _missing_test, MAYBE, datum=_DATUM, comparison=_COMPARISON)
define(
    "model.tree.compoundTest",
    _compound,
    BOOLEAN,
    datum=_DATUM,
    operator=STRING,
    comparisons=_NODES,
    test=_TEST,
)
define(
    "model.tree.surrogateTest",
    _surrogate,
    BOOLEAN,
    datum=_DATUM,
    comparisons=_NODES,
    missingTest=_MISSING_TEST,
)
define(
    "model.tree.simpleWalk",
    Specialised(_walk),
    S,
    datum=_DATUM,
    treeNode=RecordWith(T, _TWO_WAYS),
    test=_TEST,
)
define(
    "model.tree.missingWalk",
    Specialised(_walk),
    S,
    datum=_DATUM,
    treeNode=_THREE_WAY_NODE,
    test=_MISSING_TEST,
)
define(
    "model.tree.simpleTree",
    Specialised(_simple_tree),
    S,
    datum=_DATUM,
    treeNode=RecordWith(T, _TESTED | _TWO_WAYS),
)
