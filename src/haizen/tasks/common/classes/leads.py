"""By how much an answer leads, for the tasks that rank. See `Task.lead`."""

import math

import numpy as np

from haizen.core.tensors import Array
from haizen.tasks.common.classes.scores import SCORE_TOLERANCE, activated

_SMALLEST = 1e-30


def top_lead(logits: Array, answer: Array) -> float:
    """Returns by how much the class that is best in `answer` beats every other in `logits`.

    Classes lie along the last axis. Of several rows, the closest counts.
    """
    if not answer.size:
        return math.inf
    others = logits.reshape(-1, answer.shape[-1]).astype(np.float64)
    best = np.arange(len(others)), answer.argmax(axis=-1).reshape(-1)
    own = others[best]
    others[best] = -np.inf
    with np.errstate(invalid="ignore"):
        return float((own - others.max(axis=1)).min())


def logarithms(probabilities: Array) -> Array:
    """Returns values whose differences are those of the logits that a softmax was given."""
    return np.asarray(np.log(np.maximum(probabilities.astype(np.float64), _SMALLEST)))


def score_lead(logits: Array, answer: Array) -> float:
    """Returns how far `logits` may yet move before a sigmoid puts one out of tolerance of `answer`'s."""
    scores = activated(answer, "sigmoid")
    limits = np.clip([scores - SCORE_TOLERANCE, scores + SCORE_TOLERANCE], 0, 1)
    with np.errstate(divide="ignore", invalid="ignore"):
        low, high = np.log(limits) - np.log1p(-limits)
        return float(np.minimum(logits - low, high - logits).min())
