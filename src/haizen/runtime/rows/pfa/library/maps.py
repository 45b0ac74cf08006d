"""PFA's map functions, map.*."""

import operator
from typing import Any

from haizen.runtime.rows.pfa.library.signatures import A, B, Compute, Match, Specialised, Z, define, function
from haizen.runtime.rows.pfa.order import sort_key
from haizen.runtime.rows.pfa.types import BOOLEAN, INT, STRING, ArrayOf, MapOf
from haizen.runtime.rows.pfa.values import Failure

_AS, _BS = MapOf(A), MapOf(B)
_KEYS = ArrayOf(STRING)


def _key_of(extreme: Compute) -> Specialised:
    """Makes map.argmax or map.argmin. A tie goes to the first key in alphabetical order."""

    def make(match: Match) -> Compute:
        key = sort_key(match[A])

        def find(pairs: dict[str, Any]) -> Any:
            if not pairs:
                raise Failure("empty map")
            return extreme(sorted(pairs), key=lambda name: key(pairs[name]))

        return find

    return Specialised(make)


def _zip_map(a: dict[str, Any], b: dict[str, Any], compute: Compute) -> dict[str, Any]:
    if a.keys() != b.keys():
        raise Failure("misaligned maps")
    return {key: compute(a[key], b[key]) for key in a}


def _mapped(pairs: dict[str, Any], compute: Compute) -> dict[str, Any]:
    return {key: compute(key, value) for key, value in pairs.items()}


def _kept(pairs: dict[str, Any], keeps: Compute) -> dict[str, Any]:
    return {key: value for key, value in pairs.items() if keeps(key, value)}


define("map.len", len, INT, m=_AS)
define("map.keys", list, _KEYS, m=_AS)
define("map.values", lambda m: list(m.values()), ArrayOf(A), m=_AS)
define("map.containsKey", operator.contains, BOOLEAN, m=_AS, key=STRING)
define("map.containsKey", lambda m, f: any(map(f, m)), BOOLEAN, m=_AS, fcn=function(STRING, gives=BOOLEAN))
define("map.add", lambda m, key, value: m | {key: value}, _AS, m=_AS, key=STRING, value=A)
define("map.remove", lambda m, key: _kept(m, lambda name, _: name != key), _AS, m=_AS, key=STRING)
define("map.only", lambda m, keys: _kept(m, lambda name, _: name in keys), _AS, m=_AS, keys=_KEYS)
define("map.except", lambda m, keys: _kept(m, lambda name, _: name not in keys), _AS, m=_AS, keys=_KEYS)
define("map.update", operator.or_, _AS, base=_AS, overlay=_AS)
define("map.argmax", _key_of(max), STRING, m=_AS)
define("map.argmin", _key_of(min), STRING, m=_AS)
define("map.map", lambda m, f: _mapped(m, lambda _, value: f(value)), _BS, m=_AS, fcn=function(A, gives=B))
define("map.mapWithKey", _mapped, _BS, m=_AS, fcn=function(STRING, A, gives=B))
define(
    "map.filter", lambda m, f: _kept(m, lambda _, value: f(value)), _AS, m=_AS, fcn=function(A, gives=BOOLEAN)
)
define("map.filterWithKey", _kept, _AS, m=_AS, fcn=function(STRING, A, gives=BOOLEAN))
define("map.zipmap", _zip_map, MapOf(Z), a=_AS, b=_BS, fcn=function(A, B, gives=Z))
