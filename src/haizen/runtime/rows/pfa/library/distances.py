"""PFA's functions metric.* and model.cluster.*."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from haizen.runtime.rows.pfa.library.core import divide, power
from haizen.runtime.rows.pfa.library.mathematics import exp, sqrt
from haizen.runtime.rows.pfa.library.signatures import (
    VECTOR,
    A,
    B,
    C,
    Compute,
    Match,
    RecordWith,
    Specialised,
    define,
    function,
    nullable,
)
from haizen.runtime.rows.pfa.types import BOOLEAN, DOUBLE, INT, ArrayOf
from haizen.runtime.rows.pfa.values import Failure

_METRIC = function(A, B, gives=DOUBLE)
_WITH_GAPS = {"similarity": _METRIC, "x": ArrayOf(nullable(A)), "y": ArrayOf(nullable(B))}
_FLAGS = {"x": ArrayOf(BOOLEAN), "y": ArrayOf(BOOLEAN)}
_PAIRS = ("00", "01", "10", "11")


def _aligned(*vectors: Sequence[Any]) -> list[tuple[Any, ...]]:
    if len(set(map(len, vectors))) != 1:
        raise Failure(
            f"dimensions of vectors do not match: {' and '.join(str(len(each)) for each in vectors)}"
        )
    return list(zip(*vectors, strict=True))


def _simple_euclidean(x: list[float], y: list[float]) -> float:
    return sqrt(sum((a - b) * (a - b) for a, b in _aligned(x, y)))


def _with_gaps(total: Callable[[list[float]], float], finish: Callable[[float], float] = float) -> Compute:
    """Makes a distance that totals the pairs that are present, and scales up for the missing ones."""

    def distance(
        similarity: Compute, x: list[Any], y: list[Any], weights: list[float] | None = None
    ) -> float:
        triples = _aligned(x, y, [1.0] * len(x) if weights is None else weights)
        present = [(similarity(a, b), weight) for a, b, weight in triples if a is not None and b is not None]
        if not (known := sum(weight for _, weight in present)):
            return math.nan
        return finish(total([term for term, _ in present]) * sum(weight for *_, weight in triples) / known)

    return distance


def _squares(terms: list[float]) -> float:
    return sum(term * term for term in terms)


def _largest(terms: list[float]) -> float:
    return max(0.0, *terms)


def _minkowski(
    similarity: Compute, x: list[Any], y: list[Any], p: float, weights: list[float] | None = None
) -> Any:
    if not p > 0:
        raise Failure("Minkowski parameter p must be positive")
    finite = _with_gaps(
        lambda terms: sum(power(term, p) for term in terms), lambda total: power(total, 1 / p)
    )
    return (_with_gaps(_largest) if math.isinf(p) else finite)(similarity, x, y, weights)


def _binary_similarity(x: list[bool], y: list[bool], *weights: float) -> float:
    """`weights` are those of the pairs 00, 01, 10 and 11: four for the numerator, then the denominator's."""
    counts = Counter(2 * a + b for a, b in _aligned(x, y))
    terms = [weight * counts[position % 4] for position, weight in enumerate(weights)]
    return divide(sum(terms[:4]), sum(terms[4:]))


def _closest_n(match: Match) -> Compute:
    center_of = match.fields["center"]

    def closest(n: int, datum: Any, clusters: list[Any], metric: Compute = _simple_euclidean) -> list[Any]:
        if n < 0:
            raise Failure("n must be nonnegative")
        distances = [metric(datum, center_of(cluster)) for cluster in clusters]
        if any(map(math.isnan, distances)):
            raise Failure("the distance to a cluster is NaN")
        return [
            clusters[position] for position in sorted(range(len(clusters)), key=distances.__getitem__)[:n]
        ]

    return closest


def _closest(match: Match) -> Compute:
    closest_n = _closest_n(match)

    def closest(datum: Any, clusters: list[Any], *metric: Compute) -> Any:
        if not clusters:
            raise Failure("no clusters")
        return closest_n(1, datum, clusters, *metric)[0]

    return closest


def _gaussian(x: float, y: float, sigma: float) -> float:
    return exp(divide(-math.log(2) * (x - y) * (x - y), sigma * sigma))


define("metric.simpleEuclidean", _simple_euclidean, DOUBLE, x=VECTOR, y=VECTOR)
define("metric.absDiff", lambda x, y: abs(x - y), DOUBLE, x=DOUBLE, y=DOUBLE)
define("metric.gaussianSimilarity", _gaussian, DOUBLE, x=DOUBLE, y=DOUBLE, sigma=DOUBLE)
for _weights in ({}, {"missingWeight": VECTOR}):
    define("metric.euclidean", _with_gaps(_squares, sqrt), DOUBLE, **_WITH_GAPS, **_weights)
    define("metric.squaredEuclidean", _with_gaps(_squares), DOUBLE, **_WITH_GAPS, **_weights)
    define("metric.chebyshev", _with_gaps(_largest), DOUBLE, **_WITH_GAPS, **_weights)
    define("metric.taxicab", _with_gaps(sum), DOUBLE, **_WITH_GAPS, **_weights)
    define("metric.minkowski", _minkowski, DOUBLE, **_WITH_GAPS, p=DOUBLE, **_weights)
define(
    "metric.simpleMatching", lambda x, y: _binary_similarity(x, y, 1, 0, 0, 1, 1, 1, 1, 1), DOUBLE, **_FLAGS
)
define("metric.jaccard", lambda x, y: _binary_similarity(x, y, 0, 0, 0, 1, 0, 1, 1, 1), DOUBLE, **_FLAGS)
define("metric.tanimoto", lambda x, y: _binary_similarity(x, y, 1, 0, 0, 1, 1, 2, 2, 1), DOUBLE, **_FLAGS)
define(
    "metric.binarySimilarity",
    _binary_similarity,
    DOUBLE,
    **_FLAGS,
    **{s + p: DOUBLE for s in "cd" for p in _PAIRS},
)

for _parameters in (
    {"datum": VECTOR, "clusters": ArrayOf(RecordWith(C, {"center": VECTOR}))},
    {"datum": A, "clusters": ArrayOf(RecordWith(C, {"center": B})), "metric": _METRIC},
):
    define("model.cluster.closest", Specialised(_closest), C, **_parameters)
    define("model.cluster.closestN", Specialised(_closest_n), ArrayOf(C), n=INT, **_parameters)
