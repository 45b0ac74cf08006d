"""PFA's array functions, a.*."""

import functools
import itertools
import math
import operator
from collections.abc import Iterable
from typing import Any

from haizen.runtime.rows.pfa.library.core import divide
from haizen.runtime.rows.pfa.library.mathematics import exp, ln
from haizen.runtime.rows.pfa.library.signatures import (
    A_NUMBER,
    VECTOR,
    A,
    B,
    C,
    Compute,
    Match,
    Specialised,
    Z,
    define,
    function,
    nullable,
)
from haizen.runtime.rows.pfa.order import equality_key, sort_key
from haizen.runtime.rows.pfa.types import BOOLEAN, DOUBLE, FLOAT, INT, STRING, ArrayOf, MapOf
from haizen.runtime.rows.pfa.values import RANGES, Convert, Failure, check_length, fitted_to

_AS, _BS, _ZS = ArrayOf(A), ArrayOf(B), ArrayOf(Z)
_TEST = function(A, gives=BOOLEAN)


def _filled(items: list[Any]) -> list[Any]:
    if not items:
        raise Failure("empty array")
    return items


def first_n(items: list[Any], n: int) -> list[Any]:
    if n < 0:
        raise Failure("n < 0")
    return items[:n]


def _flatten(arrays: Iterable[list[Any]]) -> list[Any]:
    flat: list[Any] = []
    for items in arrays:
        check_length(len(flat) + len(items))
        flat += items
    return flat


def _replace(items: list[Any], index: int, item: Any) -> list[Any]:
    if not -len(items) <= index < len(items):
        raise Failure("index out of range")
    copy = items.copy()
    copy[index] = item
    return copy


def _define_search(name: str, from_positions: Compute) -> None:
    """Defines a search function for three kinds of needle: a subsequence, one item, or a predicate."""
    gives = BOOLEAN if name == "a.contains" else INT

    def of_a_run(match: Match) -> Compute:
        key = equality_key(match[A])

        def search(haystack: list[Any], needle: list[Any]) -> Any:
            keys, run = list(map(key, haystack)), list(map(key, needle))
            starts = range(len(keys) - len(run) + 1 if run or name != "a.count" else 0)
            return from_positions([start for start in starts if keys[start : start + len(run)] == run])

        return search

    def of_an_item(match: Match) -> Compute:
        search = of_a_run(match)
        return lambda haystack, needle: search(haystack, [needle])

    def of_a_test(haystack: list[Any], test: Compute) -> Any:
        passing = (position for position, item in enumerate(haystack) if test(item))
        return from_positions(list(itertools.islice(passing, None if name == "a.count" else 1)))

    define(name, Specialised(of_a_run), gives, haystack=_AS, needle=_AS)
    define(name, Specialised(of_an_item), gives, haystack=_AS, needle=A)
    define(name, of_a_test, gives, haystack=_AS, needle=_TEST)


def _ordered(compute: Compute) -> Specialised:
    """Wraps `compute` so that its first argument is the sort key for the array's items."""
    return Specialised(lambda match: functools.partial(compute, sort_key(match[A])))


def _define_extremes(name: str, is_largest: bool) -> None:
    def positions(key: Convert, items: list[Any]) -> list[int]:
        return sorted(range(len(_filled(items))), key=lambda at: key(items[at]), reverse=is_largest)

    define(f"a.{name}", _ordered(lambda key, a: a[positions(key, a)[0]]), A, a=_AS)
    define(f"a.arg{name}", _ordered(lambda key, a: positions(key, a)[0]), INT, a=_AS)
    define(
        f"a.{name}N",
        _ordered(lambda key, a, n: [a[at] for at in first_n(positions(key, a), n)]),
        _AS,
        a=_AS,
        n=INT,
    )
    define(
        f"a.arg{name}N", _ordered(lambda key, a, n: first_n(positions(key, a), n)), ArrayOf(INT), a=_AS, n=INT
    )


def _accumulating(combine: Compute, start: int) -> Specialised:
    def make(match: Match) -> Compute:
        fitted = fitted_to(match[A])
        if match[A] in RANGES and combine is operator.add:
            return lambda items: fitted(sum(items))
        if match[A] in RANGES:
            return lambda items: 0 if 0 in items else functools.reduce(lambda x, y: fitted(x * y), items, 1)
        return lambda items: functools.reduce(lambda x, y: fitted(combine(x, y)), items, float(start))

    return Specialised(make)


def _median(match: Match) -> Compute:
    """Makes the median function. For an even count, floats take the mean and other types the lower item."""
    key, fitted = sort_key(match[A]), fitted_to(match[A])

    def median(items: list[Any]) -> Any:
        ordered = sorted(_filled(items), key=key)
        low, high = ordered[(len(items) - 1) // 2], ordered[len(items) // 2]
        return fitted((low + high) / 2) if match[A] in (FLOAT, DOUBLE) and len(items) % 2 == 0 else low

    return median


def _mode(match: Match) -> Compute:
    """Makes the mode function. A tie goes to the median of the most common items."""
    key, median = sort_key(match[A]), _median(match)

    def mode(items: list[Any]) -> Any:
        runs = [list(run) for _, run in itertools.groupby(sorted(_filled(items), key=key), key)]
        longest = max(map(len, runs))
        return median([run[0] for run in runs if len(run) == longest])

    return mode


def _log_sum_exp(values: list[float]) -> float:
    largest = max(values, default=math.nan)
    return ln(sum(exp(value - largest) for value in values)) + largest


def _zip_map(*arguments: Any) -> list[Any]:
    *arrays, compute = arguments
    if len(set(map(len, arrays))) != 1:
        raise Failure("misaligned arrays")
    return list(map(compute, *arrays))


def _group_by(items: list[Any], name_of: Compute) -> dict[str, list[Any]]:
    groups: dict[str, list[Any]] = {}
    for item in items:
        groups.setdefault(name_of(item), []).append(item)
    return groups


define("a.len", len, INT, a=_AS)
define("a.subseq", lambda a, start, end: a[start:end], _AS, a=_AS, start=INT, end=INT)
define("a.head", lambda a: _filled(a)[0], A, a=_AS)
define("a.last", lambda a: _filled(a)[-1], A, a=_AS)
define("a.tail", lambda a: _filled(a)[1:], _AS, a=_AS)
define("a.init", lambda a: _filled(a)[:-1], _AS, a=_AS)
define("a.concat", lambda a, b: _flatten([a, b]), _AS, a=_AS, b=_AS)
define("a.append", lambda a, item: _flatten([a, [item]]), _AS, a=_AS, item=A)
define("a.replace", _replace, _AS, a=_AS, index=INT, item=A)
define("a.flatten", _flatten, _AS, a=ArrayOf(_AS))
define("a.reverse", lambda a: a[::-1], _AS, a=_AS)
define("a.sort", _ordered(lambda key, a: sorted(a, key=key)), _AS, a=_AS)
_define_search("a.contains", bool)
_define_search("a.count", len)
_define_search("a.index", lambda positions: positions[0] if positions else -1)
_define_extremes("max", is_largest=True)
_define_extremes("min", is_largest=False)

define("a.sum", _accumulating(operator.add, 0), A, a=ArrayOf(A_NUMBER))
define("a.product", _accumulating(operator.mul, 1), A, a=ArrayOf(A_NUMBER))
define("a.mean", lambda a: divide(sum(a), len(a)), DOUBLE, a=VECTOR)
define("a.logsumexp", _log_sum_exp, DOUBLE, a=VECTOR)
define("a.median", Specialised(_median), A, a=_AS)
define("a.mode", Specialised(_mode), A, a=_AS)

define("a.map", _zip_map, _BS, a=_AS, fcn=function(A, gives=B))
define(
    "a.mapWithIndex", lambda a, f: _zip_map(range(len(a)), a, f), _BS, a=_AS, fcn=function(INT, A, gives=B)
)
define("a.zipmap", _zip_map, _ZS, a=_AS, b=_BS, fcn=function(A, B, gives=Z))
define("a.zipmap", _zip_map, _ZS, a=_AS, b=_BS, c=ArrayOf(C), fcn=function(A, B, C, gives=Z))
define("a.flatMap", lambda a, f: _flatten(map(f, a)), _BS, a=_AS, fcn=function(A, gives=_BS))
define("a.filter", lambda a, f: list(filter(f, a)), _AS, a=_AS, fcn=_TEST)
define(
    "a.filterMap",
    lambda a, f: [x for x in map(f, a) if x is not None],
    _BS,
    a=_AS,
    fcn=function(A, gives=nullable(B)),
)
define("a.any", lambda a, f: any(map(f, a)), BOOLEAN, a=_AS, fcn=_TEST)
define("a.all", lambda a, f: all(map(f, a)), BOOLEAN, a=_AS, fcn=_TEST)
define("a.reduce", lambda a, f: functools.reduce(f, _filled(a)), A, a=_AS, fcn=function(A, A, gives=A))
define(
    "a.fold", lambda a, zero, f: functools.reduce(f, a, zero), B, a=_AS, zero=B, fcn=function(B, A, gives=B)
)
define("a.groupby", _group_by, MapOf(_AS), a=_AS, fcn=function(A, gives=STRING))
