"""What the tasks that score each token of a text share."""

import numpy as np

from haizen.core.errors import ModelError
from haizen.core.tensors import Array, Tensors
from haizen.tasks.common.features import Features, of_tokens
from haizen.tasks.common.text.config import TextSettings
from haizen.tasks.config import TaskConfig


class TokenHeadConfig(TaskConfig, frozen=True, kw_only=True):
    text: TextSettings
    gives_probabilities: bool = False  # Whether the graph was exported with its softmax.

    def logits_of(self, output: Array) -> Array:
        """Returns a float32 copy of some of the graph's output, as logits."""
        values = output.astype(np.float32)
        return np.log(np.maximum(values, 1e-30)) if self.gives_probabilities else values


def softmax(logits: Array) -> Array:
    """Works along the last axis. A logit of minus infinity is ruled out, and gets a score of zero."""
    scores: Array = np.exp(logits.astype(np.float64) - _largest(logits))
    scores /= scores.sum(axis=-1, keepdims=True)
    return scores


def log_totals(logits: Array) -> Array:
    """Returns the logarithm of what `softmax` divides each row's exponentials by."""
    largest = _largest(logits)
    return np.asarray(largest[..., 0] + np.log(np.exp(logits.astype(np.float64) - largest).sum(axis=-1)))


def _largest(logits: Array) -> Array:
    largest: Array = logits.max(axis=-1, keepdims=True)
    if not np.isfinite(largest).all():
        raise ModelError("the model's scores for this input are not finite numbers")
    return largest


def features_of_windows(feeds: Tensors) -> Features:
    return of_tokens(feeds["input_ids"][feeds["attention_mask"] != 0])
