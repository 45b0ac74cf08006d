"""model.reg.linear, and the vector arithmetic of la.* that goes with it."""

import operator
from collections.abc import Callable
from typing import Any

from haizen.runtime.rows.pfa.library.signatures import (
    VECTOR,
    Compute,
    Match,
    RecordWith,
    Specialised,
    T,
    define,
)
from haizen.runtime.rows.pfa.types import DOUBLE, ArrayOf, MapOf, Type
from haizen.runtime.rows.pfa.values import Failure

Dense = list[float]
Sparse = dict[str, float]
_SPARSE = MapOf(DOUBLE)


def _dense(datum: Dense, coeff: Dense, const: float) -> float:
    if len(datum) != len(coeff):
        raise Failure(f"misaligned coeff: the datum has {len(datum)} values, and the model {len(coeff)}")
    return float(sum(map(operator.mul, datum, coeff)) + const)


def _dense_rows(datum: Dense, coeff: list[Dense], const: Dense) -> Dense:
    if len(coeff) != len(const):
        raise Failure("misaligned const")
    return [_dense(datum, *row) for row in zip(coeff, const, strict=True)]


def _sparse(datum: Sparse, coeff: Sparse, const: float) -> float:
    """A key that one side lacks counts as zero."""
    return sum(datum.get(key, 0.0) * coeff.get(key, 0.0) for key in coeff | datum) + const


def _sparse_rows(datum: Sparse, coeff: dict[str, Sparse], const: Sparse) -> Sparse:
    return {row: _sparse(datum, coeff.get(row, {}), const.get(row, 0.0)) for row in {**coeff, **const}}


def _define_linear(compute: Compute, datum: Type, coeff: Type, const: Type) -> None:
    def make(match: Match) -> Compute:
        coeff_of, const_of = match.fields["coeff"], match.fields["const"]
        return lambda datum, model: compute(datum, coeff_of(model), const_of(model))

    model = RecordWith(T, {"coeff": coeff, "const": const})
    define("model.reg.linear", Specialised(make), const, datum=datum, model=model)


def _item_by_item(combine: Callable[[Any, Any], Any]) -> Compute:
    def compute(x: Dense, y: Dense) -> Dense:
        if len(x) != len(y):
            raise Failure("misaligned matrices")
        return list(map(combine, x, y))

    return compute


_define_linear(_dense, VECTOR, VECTOR, DOUBLE)
_define_linear(_dense_rows, VECTOR, ArrayOf(VECTOR), VECTOR)
_define_linear(_sparse, _SPARSE, _SPARSE, DOUBLE)
_define_linear(_sparse_rows, _SPARSE, MapOf(_SPARSE), _SPARSE)
define("la.add", _item_by_item(operator.add), VECTOR, x=VECTOR, y=VECTOR)
define("la.sub", _item_by_item(operator.sub), VECTOR, x=VECTOR, y=VECTOR)
define("la.scale", lambda x, alpha: [each * alpha for each in x], VECTOR, x=VECTOR, alpha=DOUBLE)
