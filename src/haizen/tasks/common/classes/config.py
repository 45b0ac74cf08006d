"""A classifier's classes, and how its answer looks to clients."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from msgspec import Struct

from haizen.core.task_schema import (
    COUNT,
    INTEGER,
    NUMBER,
    STRING,
    RequestParameter,
    TaskSchema,
    array_of,
    object_of,
    strings,
)
from haizen.core.tensors import TensorSpec

Activation = Literal["softmax", "sigmoid", "none"]
ACTIVATIONS: tuple[Activation, ...] = ("softmax", "sigmoid", "none")
DEFAULT_TOP_K = 5


class Classes(Struct, frozen=True):
    labels: tuple[str, ...] = ()
    activation: Activation = "softmax"  # What is applied to the graph's output.
    # A distribution sums to 1, and scores are final but independent. None if the graph was not examined.
    graph_gives: Literal["logits", "distribution", "scores"] | None = None


RANKED = TaskSchema(
    array_of(object_of(label=STRING, index=INTEGER, score=NUMBER)),
    (
        strings("label", 2),
        TensorSpec("index", "int64", (None, None)),
        TensorSpec("score", "float32", (None, None)),
    ),
    (RequestParameter("top_k", "How many classes to return", COUNT | {"default": DEFAULT_TOP_K}),),
)
_FUNCTION_TO_APPLY = RequestParameter(
    "function_to_apply",
    "What turns the logits into scores, in place of the model's own choice",
    STRING | {"enum": list(ACTIVATIONS)},
)
# The schema of a task that uses `Classifier`.
CLASSIFIED = replace(RANKED, parameters=(*RANKED.parameters, _FUNCTION_TO_APPLY))


def scores_output(names: Sequence[str]) -> str:
    """Which of a graph's outputs holds the classes' scores."""
    return "logits" if "logits" in names else names[0]
