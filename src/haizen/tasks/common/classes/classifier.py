"""From logits to ranked labels: the half that image and text classifiers share."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from haizen.core.errors import ModelError
from haizen.core.predictor import Signature
from haizen.core.tensors import Array, Tensors
from haizen.tasks.common.classes.config import DEFAULT_TOP_K, Classes, scores_output
from haizen.tasks.common.features import Features, of_scores
from haizen.tasks.common.parameters import top_k

_SCORE_TOLERANCE = 0.05


class Classifier:
    """A mixin that gives a task its classification methods. List it before `Task` among the bases."""

    def __init__(self, classes: Classes, graph: Signature) -> None:
        self._labels = classes.labels
        self._activation = classes.activation
        self._output = scores_output([spec.name for spec in graph.outputs])
        # If the classes are not exclusive, each score is an answer, so comparing only the best would prove
        # little.
        self._is_exclusive = classes.activation == "softmax" or classes.graph_gives == "distribution"
        self.agreement = (
            "same top-1 class" if self._is_exclusive else f"every score within {_SCORE_TOLERANCE}"
        )

    def read(self, feeds: Tensors, outputs: Tensors) -> Tensors:
        logits = outputs[self._output].reshape(-1)
        if self._labels and len(logits) != len(self._labels):
            raise ModelError(f"the model gives {len(logits)} scores but has {len(self._labels)} labels")
        return {"logits": logits}

    def present(self, numbers: Tensors, parameters: Mapping[str, Any], context: Any) -> list[dict[str, Any]]:
        logits = numbers["logits"].astype(np.float64)
        # This makes few NumPy calls, since each starts with cold CPU caches after the engine has run.
        if not math.isfinite(logits.sum()):
            raise ModelError("the model's scores for this input are not finite numbers")
        count = min(top_k(parameters, DEFAULT_TOP_K), len(logits))
        best = logits.argpartition(-count)[-count:]
        ranked = sorted(zip(self._scores(logits)[best].tolist(), best.tolist(), strict=True), key=_best_first)
        return [
            {"label": self._labels[index] if self._labels else str(index), "index": index, "score": score}
            for score, index in ranked
        ]

    def agrees(self, numbers: Tensors, reference: Tensors) -> bool:
        logits, expected = numbers["logits"], reference["logits"]
        if not np.isfinite(logits).all():
            return False
        if self._is_exclusive:
            return bool(logits.argmax() == expected.argmax())
        return bool(np.abs(self._scores(logits) - self._scores(expected)).max() <= _SCORE_TOLERANCE)

    def prediction_features(self, numbers: Tensors) -> Features:
        return of_scores(numbers["logits"])

    def _scores(self, logits: Array) -> Array:
        scores: Array = logits.astype(np.float64, copy=False)
        if self._activation == "softmax":
            scores = np.exp(scores - scores.max())
            scores /= scores.sum()
        elif self._activation == "sigmoid":
            scores = np.exp(-np.logaddexp(0, -scores))
        return scores


def _best_first(scored: tuple[float, int]) -> tuple[float, int]:
    return -scored[0], scored[1]
