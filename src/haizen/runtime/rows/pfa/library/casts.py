"""PFA's functions cast.*, enum.* and impute.*."""

import math
from collections.abc import Sequence
from typing import Any

from haizen.runtime.rows.pfa.library.mathematics import rounding_to
from haizen.runtime.rows.pfa.library.signatures import A, AnyEnum, Specialised, define, nullable
from haizen.runtime.rows.pfa.types import BOOLEAN, DOUBLE, FLOAT, INT, LONG, NUMBERS, STRING, ArrayOf, Type
from haizen.runtime.rows.pfa.values import Convert, Failure, check_length, to_single, unchanged


def _define_fanouts(name: str, type_: Type, convert: Convert) -> None:
    def one_hot(x: Any, choices: Sequence[Any], out_of_range: bool = False) -> list[Any]:
        check_length(len(choices))
        return [convert(x == choice) for choice in choices] + [convert(x not in choices)] * out_of_range

    def of_string(x: str, dictionary: list[str], out_of_range: bool) -> list[Any]:
        if len(set(dictionary)) != len(dictionary):
            raise Failure("non-distinct values in dictionary")
        return one_hot(x, dictionary, out_of_range)

    def of_int(x: int, minimum: int, maximum: int, out_of_range: bool) -> list[Any]:
        return one_hot(x, range(minimum, maximum), out_of_range)

    gives = ArrayOf(type_)
    define(name, Specialised(lambda match: lambda x: one_hot(x, match.enum.symbols)), gives, x=AnyEnum())
    define(name, of_string, gives, x=STRING, dictionary=ArrayOf(STRING), outOfRange=BOOLEAN)
    define(name, of_int, gives, x=INT, minimum=INT, maximum=INT, outOfRange=BOOLEAN)


def _present(x: Any) -> Any:
    if x is None:
        raise Failure("encountered null")
    return x


def _finite(x: float) -> float:
    if not math.isfinite(x):
        raise Failure("encountered nan" if math.isnan(x) else f"encountered {x:+}")
    return x


for _type in NUMBERS:
    define("cast.int", rounding_to(INT), INT, x=_type)
    define("cast.long", rounding_to(LONG), LONG, x=_type)
    define("cast.float", to_single, FLOAT, x=_type)
    define("cast.double", float, DOUBLE, x=_type)
_define_fanouts("cast.fanoutBoolean", BOOLEAN, bool)
_define_fanouts("cast.fanoutInt", INT, int)
_define_fanouts("cast.fanoutLong", LONG, int)
_define_fanouts("cast.fanoutFloat", FLOAT, float)
_define_fanouts("cast.fanoutDouble", DOUBLE, float)

define("enum.toString", unchanged, STRING, x=AnyEnum())
define("enum.toInt", Specialised(lambda match: match.enum.symbols.index), INT, x=AnyEnum())
define("enum.numSymbols", Specialised(lambda match: lambda x: len(match.enum.symbols)), INT, x=AnyEnum())

define("impute.errorOnNull", _present, A, x=nullable(A))
define("impute.defaultOnNull", lambda x, default: default if x is None else x, A, x=nullable(A), default=A)
for _type in (FLOAT, DOUBLE):
    define("impute.isnan", math.isnan, BOOLEAN, x=_type)
    define("impute.isinf", math.isinf, BOOLEAN, x=_type)
    define("impute.isnum", math.isfinite, BOOLEAN, x=_type)
    define("impute.errorOnNonNum", _finite, _type, x=_type)
    define("impute.defaultOnNonNum", lambda x, y: x if math.isfinite(x) else y, _type, x=_type, default=_type)
