"""Keep a classifier's softmax or sigmoid from being applied to a graph that ends in one already."""

import math
from collections.abc import Sequence

import numpy as np
import onnx
from msgspec.structs import replace

from haizen.core.tensors import Tensors
from haizen.tasks.common.classes.config import Classes, scores_output
from haizen.tasks.common.value_ranges import range_of

_ROUNDING = 5e-3  # This allows for a sum of float16 values.


def fitted_to_the_graph(classes: Classes, graph: onnx.ModelProto, numbers: Sequence[Tensors]) -> Classes:
    """Returns the classes with the activation that the graph's output still needs.

    A config file describes the model as it was trained, but an export often adds the activation. A softmax in
    any form shows in the reference's answers. A sigmoid shows only in the graph, since logits too may happen
    to lie between 0 and 1.
    """
    answers = [each["logits"].astype(np.float64) for each in numbers]
    if _are_distributions(answers):
        return replace(classes, activation="none", graph_gives="distribution")
    are_logarithms = _are_distributions([np.exp(np.minimum(each, 1)) for each in answers])
    if are_logarithms and classes.activation != "none":
        # The softmax of a log-softmax is the softmax itself.
        return replace(classes, activation="softmax", graph_gives="logits")
    low, high = range_of(graph, scores_output([value.name for value in graph.graph.output]))
    # Such a range means probabilities, multiples of them such as percentages, or their logarithms.
    if (low >= 0 and high < math.inf) or high <= 0:
        return replace(classes, activation="none", graph_gives="scores")
    return replace(classes, graph_gives="logits")


def notes_on(before: Classes, after: Classes) -> list[str]:
    is_changed = before.activation != after.activation
    return ["The graph ends in an activation of its own, so no other is applied."] * is_changed


def _are_distributions(answers: Sequence[np.ndarray]) -> bool:
    return bool(answers) and all(
        len(each) > 1 and each.min() >= 0 and abs(each.sum() - 1) <= _ROUNDING for each in answers
    )
