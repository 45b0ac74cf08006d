"""Arithmetic, comparison and logic."""

import math
import operator
from collections.abc import Callable
from typing import Any

from haizen.runtime.rows.pfa.library.signatures import (
    A_NUMBER,
    A,
    Compute,
    Lazy,
    Match,
    Specialised,
    Wildcard,
    define,
)
from haizen.runtime.rows.pfa.order import equality_key, sort_key
from haizen.runtime.rows.pfa.types import BOOLEAN, DOUBLE, INT, LONG, NULL, Type, Union
from haizen.runtime.rows.pfa.values import Convert, Failure, fitted_to

MAYBE = Union((NULL, BOOLEAN))


def divide(x: float, y: float) -> float:
    """Divides as IEEE 754 does, giving infinity or NaN where Python would raise."""
    if y:
        return x / y
    return math.nan if x == 0 or math.isnan(x) else math.copysign(math.inf, x) * math.copysign(1, y)


def power(x: float, y: float) -> float:
    """Computes a power as Java's Math.pow does, giving infinity or NaN where Python would raise."""
    if math.isnan(y) or (abs(x) == 1 and math.isinf(y)):
        return math.nan
    try:
        return math.pow(x, y)
    except (OverflowError, ValueError):
        if x < 0 and y % 1:
            return math.nan
        return math.copysign(math.inf, x) if y % 2 == 1 else math.inf


def in_its_type(compute: Compute) -> Specialised:
    def make(match: Match) -> Compute:
        fitted = fitted_to(match[A])
        return lambda *numbers: fitted(compute(*numbers))

    return Specialised(make)


def _dividing(compute: Compute) -> Specialised:
    def checked(x: float, y: float) -> Any:
        if y == 0 and isinstance(y, int):
            raise Failure("integer division by zero")
        return math.nan if y == 0 or math.isinf(x) else compute(x, y)

    return in_its_type(checked)


def _remainder(x: float, y: float) -> float:
    return math.fmod(x, y) if isinstance(x, float) else abs(x) % abs(y) * (-1 if x < 0 else 1)


def _power_of_either(x: float, y: float) -> float:
    if isinstance(x, float):
        return power(x, y)
    if (abs(x) > 1 and y > 64) or (x == 0 and y < 0):
        return math.inf  # Infinity fails the caller's range check for every integer type.
    return int(x**y) if y >= 0 else int(x ** (y % 2)) * (abs(x) == 1)


def _comparing(compare: Compute, key_for: Callable[[Type], Convert] = sort_key) -> Specialised:
    def make(match: Match) -> Compute:
        key = key_for(match[A])
        return lambda x, y: compare(key(x), key(y))

    return Specialised(make)


def _choosing(prefers_first: Compute) -> Specialised:
    def make(match: Match) -> Compute:
        holds = _comparing(prefers_first).make(match)
        return lambda x, y: x if holds(x, y) else y

    return Specialised(make)


def _logical(deciding: bool) -> Lazy:
    """Makes "and" if `deciding` is False, and "or" if it is True. Null is Kleene's unknown."""
    return Lazy(lambda x: x is deciding, lambda x, y: y if y is deciding or x is not None else None)


define("+", in_its_type(operator.add), A, x=A_NUMBER, y=A)
define("-", in_its_type(operator.sub), A, x=A_NUMBER, y=A)
define("*", in_its_type(operator.mul), A, x=A_NUMBER, y=A)
define("/", divide, DOUBLE, x=DOUBLE, y=DOUBLE)
define("//", _dividing(operator.floordiv), A, x=Wildcard("A", (INT, LONG)), y=A)
define("u-", in_its_type(operator.neg), A, x=A_NUMBER)
define("%", _dividing(operator.mod), A, k=A_NUMBER, n=A)
define("%%", _dividing(_remainder), A, k=A_NUMBER, n=A)
define("**", in_its_type(_power_of_either), A, x=A_NUMBER, y=A)

define("cmp", _comparing(lambda x, y: (x > y) - (x < y)), INT, x=A, y=A)
define("==", _comparing(operator.eq, equality_key), BOOLEAN, x=A, y=A)
define("!=", _comparing(operator.ne, equality_key), BOOLEAN, x=A, y=A)
define("<", _comparing(operator.lt), BOOLEAN, x=A, y=A)
define("<=", _comparing(operator.le), BOOLEAN, x=A, y=A)
define(">", _comparing(operator.gt), BOOLEAN, x=A, y=A)
define(">=", _comparing(operator.ge), BOOLEAN, x=A, y=A)
define("max", _choosing(operator.ge), A, x=A, y=A)
define("min", _choosing(operator.lt), A, x=A, y=A)

define("&&", _logical(False), BOOLEAN, x=BOOLEAN, y=BOOLEAN)
define("||", _logical(True), BOOLEAN, x=BOOLEAN, y=BOOLEAN)
define("^^", operator.xor, BOOLEAN, x=BOOLEAN, y=BOOLEAN)
define("!", operator.not_, BOOLEAN, x=BOOLEAN)
define("&&&", _logical(False), MAYBE, x=MAYBE, y=MAYBE)
define("|||", _logical(True), MAYBE, x=MAYBE, y=MAYBE)
define("!!!", lambda x: None if x is None else not x, MAYBE, x=MAYBE)

for _type in (INT, LONG):
    define("&", operator.and_, _type, x=_type, y=_type)
    define("|", operator.or_, _type, x=_type, y=_type)
    define("^", operator.xor, _type, x=_type, y=_type)
    define("~", operator.invert, _type, x=_type)
