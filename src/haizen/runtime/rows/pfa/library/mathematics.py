"""m.* and m.link.*. Outside its domain a function gives NaN or an infinity, and never fails."""

import math
from collections.abc import Callable

from haizen.runtime.rows.pfa.library.core import divide, in_its_type
from haizen.runtime.rows.pfa.library.signatures import A_NUMBER, VECTOR, A, Compute, define
from haizen.runtime.rows.pfa.types import DOUBLE, FLOAT, INT, LONG, MapOf, Type
from haizen.runtime.rows.pfa.values import Failure, fitted_to

Real = Callable[[float], float]


def _total(compute: Real, pole: float | None = None) -> Real:
    """Makes a function return NaN or infinity instead of raising. At `pole` it returns minus infinity."""

    def total(x: float) -> float:
        try:
            return compute(x)
        except ValueError:
            return -math.inf if x == pole else math.nan
        except OverflowError:
            return math.copysign(math.inf, compute(math.copysign(1, x)))

    return total


exp, ln, sqrt = _total(math.exp), _total(math.log, pole=0), _total(math.sqrt)


def rounding_to(type_: Type) -> Compute:
    """Makes a function that rounds to an integer type, with halves rounded up."""
    fitted = fitted_to(type_)
    return lambda x: fitted(math.floor(x) + (x - math.floor(x) >= 0.5) if math.isfinite(x) else x)


def _whole(compute: Callable[[float], int]) -> Real:
    return lambda x: math.copysign(compute(x), x) if math.isfinite(x) else x


def _log(x: float, base: int) -> float:
    if base <= 0:
        raise Failure("base must be positive")
    return divide(ln(x), ln(base))


def _softmax(values: list[float]) -> list[float]:
    if not values:
        raise Failure("empty input")
    largest = max(values)
    powers = [exp(value - largest) for value in values]
    total = sum(powers)
    return [divide(each, total) for each in powers]


def _define_link(name: str, link: Real) -> None:
    define(name, lambda x: list(map(link, x)), VECTOR, x=VECTOR)
    define(name, lambda x: {key: link(value) for key, value in x.items()}, MapOf(DOUBLE), x=MapOf(DOUBLE))
    define(name, link, DOUBLE, x=DOUBLE)


_OF_ONE_NUMBER: dict[str, Real] = {
    "acos": _total(math.acos), "asin": _total(math.asin), "atan": math.atan, "cos": _total(math.cos),
    "sin": _total(math.sin), "tan": _total(math.tan), "cosh": _total(math.cosh), "sinh": _total(math.sinh),
    "tanh": math.tanh, "exp": exp, "expm1": _total(math.expm1), "ln": ln, "log10": _total(math.log10, pole=0),
    "ln1p": _total(math.log1p, pole=-1), "sqrt": sqrt, "ceil": _whole(math.ceil), "floor": _whole(math.floor),
    "rint": _whole(round), "special.erf": math.erf, "special.erfc": math.erfc,
}  # fmt: skip
# PFA names each of these functions after the link function that it inverts.
_LINKS: dict[str, Real] = {
    "logit": lambda x: 1 / (1 + exp(-x)),
    "probit": lambda x: math.erfc(-x / math.sqrt(2)) / 2,
    "cloglog": lambda x: -math.expm1(-exp(x)),
    "loglog": lambda x: exp(-exp(x)),
    "cauchit": lambda x: 0.5 + math.atan(x) / math.pi,
    "softplus": lambda x: max(x, 0) + math.log1p(exp(-abs(x))),
    "relu": lambda x: 0.0 if x < 0 else x,
    "tanh": math.tanh,
}

for _name, _compute in _OF_ONE_NUMBER.items():
    define(f"m.{_name}", _compute, DOUBLE, x=DOUBLE)
define("m.pi", lambda: math.pi, DOUBLE)
define("m.e", lambda: math.e, DOUBLE)
define("m.abs", in_its_type(abs), A, x=A_NUMBER)
define(
    "m.copysign", in_its_type(lambda mag, sign: -abs(mag) if sign < 0 else abs(mag)), A, mag=A_NUMBER, sign=A
)
define("m.atan2", math.atan2, DOUBLE, y=DOUBLE, x=DOUBLE)
define("m.hypot", math.hypot, DOUBLE, x=DOUBLE, y=DOUBLE)
define("m.log", _log, DOUBLE, x=DOUBLE, base=INT)
define("m.round", rounding_to(INT), INT, x=FLOAT)
define("m.round", rounding_to(LONG), LONG, x=DOUBLE)
define("m.signum", lambda x: (x > 0) - (x < 0), INT, x=DOUBLE)

for _name, _compute in _LINKS.items():
    _define_link(f"m.link.{_name}", _compute)
define("m.link.softmax", _softmax, VECTOR, x=VECTOR)
define(
    "m.link.softmax",
    lambda x: dict(zip(x, _softmax([*x.values()]), strict=True)),
    MapOf(DOUBLE),
    x=MapOf(DOUBLE),
)
