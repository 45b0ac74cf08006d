"""From a graph's logits to scores, for every task that ranks classes, documents or tokens."""

import numpy as np

from haizen.core.errors import ModelError
from haizen.core.tensors import Array
from haizen.tasks.common.classes.config import Activation

SCORE_TOLERANCE = 0.05  # A build agrees with the reference only if it moves no score by more than this.
NOT_FINITE = "the model's scores for this input are not finite numbers"


def activated(logits: Array, activation: Activation) -> Array:
    """Returns the scores in float64, without checking the logits. A softmax is over the last axis."""
    scores: Array = logits.astype(np.float64, copy=False)
    if activation == "softmax":
        return _softmax(scores, scores.max(axis=-1, keepdims=True))
    return np.exp(-np.logaddexp(0, -scores)) if activation == "sigmoid" else scores


def scores_are_close(logits: Array, expected: Array, activation: Activation) -> bool:
    errors = activated(logits, activation) - activated(expected, activation)
    return bool(np.abs(errors).max() <= SCORE_TOLERANCE)


def checked_softmax(logits: Array) -> Array:
    """Raises a ModelError unless each row has a finite best logit. Minus infinity gets a score of zero."""
    return _softmax(logits.astype(np.float64), _finite_largest(logits))


def log_totals(logits: Array) -> Array:
    """Returns the logarithm of what `checked_softmax` divides each row's exponentials by."""
    largest = _finite_largest(logits)
    return np.asarray(largest[..., 0] + np.log(np.exp(logits.astype(np.float64) - largest).sum(axis=-1)))


def _softmax(logits: Array, largest: Array) -> Array:
    scores: Array = np.exp(logits - largest)
    scores /= scores.sum(axis=-1, keepdims=True)
    return scores


def _finite_largest(logits: Array) -> Array:
    largest: Array = logits.max(axis=-1, keepdims=True)
    if not np.isfinite(largest).all():
        raise ModelError(NOT_FINITE)
    return largest
