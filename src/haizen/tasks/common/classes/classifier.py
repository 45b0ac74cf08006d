"""From logits to ranked labels: the half that image and text classifiers share."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from haizen.core.errors import BadInput, ModelError
from haizen.core.predictor import Signature
from haizen.core.tensors import Array, Tensors
from haizen.tasks.common.classes.config import ACTIVATIONS, DEFAULT_TOP_K, Activation, Classes, scores_output
from haizen.tasks.common.classes.leads import logarithms, top_lead
from haizen.tasks.common.classes.scores import NOT_FINITE, SCORE_TOLERANCE, activated, scores_are_close
from haizen.tasks.common.features import Features, of_scores
from haizen.tasks.common.parameters import one_of, top_k


class Classifier:
    """A mixin that gives a task its classification methods. List it before `Task` among the bases."""

    def __init__(self, classes: Classes, graph: Signature) -> None:
        self._labels = classes.labels
        self._activation = classes.activation
        self._graph_gives = classes.graph_gives
        self._output = scores_output([spec.name for spec in graph.outputs])
        # If the classes are not exclusive, each score is an answer, so comparing only the best would prove
        # little.
        self._is_exclusive = classes.activation == "softmax" or classes.graph_gives == "distribution"
        self.agreement = "same top-1 class" if self._is_exclusive else f"every score within {SCORE_TOLERANCE}"
        self.ranks = self._is_exclusive

    def read(self, feeds: Tensors, outputs: Tensors) -> Tensors:
        logits = outputs[self._output].reshape(-1)
        if self._labels and len(logits) != len(self._labels):
            raise ModelError(f"the model gives {len(logits)} scores but has {len(self._labels)} labels")
        return {"logits": logits}

    def present(self, numbers: Tensors, parameters: Mapping[str, Any], context: Any) -> list[dict[str, Any]]:
        logits = numbers["logits"].astype(np.float64)
        # This makes few NumPy calls, since each starts with cold CPU caches after the engine has run.
        if not math.isfinite(logits.sum()):
            raise ModelError(NOT_FINITE)
        count = min(top_k(parameters, DEFAULT_TOP_K), len(logits))
        best = logits.argpartition(-count)[-count:]
        scores = activated(logits, self._activation_for(parameters))
        ranked = sorted(zip(scores[best].tolist(), best.tolist(), strict=True), key=_best_first)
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
        return scores_are_close(logits, expected, self._activation)

    def lead(self, numbers: Tensors, answer: Tensors) -> float:
        logits = numbers["logits"]
        return top_lead(
            logarithms(logits) if self._graph_gives == "distribution" else logits, answer["logits"]
        )

    def scores(self, numbers: Tensors) -> Array:
        return activated(numbers["logits"], self._activation)

    def prediction_features(self, numbers: Tensors) -> Features:
        return of_scores(numbers["logits"])

    def _activation_for(self, parameters: Mapping[str, Any]) -> Activation:
        asked = one_of(parameters, "function_to_apply", ACTIVATIONS)
        if asked is None or (asked, self._graph_gives) == ("softmax", "distribution"):
            return self._activation
        if self._graph_gives in ("distribution", "scores"):
            raise BadInput(
                f"function_to_apply cannot be {asked}: the graph ends in an activation of its own, "
                "so its logits are not known"
            )
        return asked


def _best_first(scored: tuple[float, int]) -> tuple[float, int]:
    return -scored[0], scored[1]
