"""A model's own library, which the compiler checks a task against."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from haizen.core.task_schema import EVERY_LABEL
from haizen.core.tensors import Tensors

_TOLERANCE = 2e-3


def scores_differ(presented: Any, wanted: Any) -> str | None:
    """Compares a vector, or ranked labels, with the library's numbers in the same order."""
    found = np.array([each["score"] if isinstance(each, dict) else each for each in presented])
    if found.shape != wanted.shape:
        return f"its answer has {len(found)} numbers, not {len(wanted)}"
    worst = int(np.abs(found - wanted).argmax())
    if abs(found[worst] - wanted[worst]) <= _TOLERANCE * max(np.abs(wanted).max(), 0.1):
        return None
    return f"it gives {found[worst]:.4g} in place of {wanted[worst]:.4g}"


@dataclass(frozen=True)
class Library:
    """A model's own library.

    Each comparison takes haizen's result and then the library's, and returns how they differ, or None.
    """

    name: str
    noun: str  # What an instance is, such as "photo".
    cases: Sequence[tuple[Any, bool]]  # Synthetic instances, each with whether its answer is compared too.
    inputs: Callable[[Any], Tensors]  # What the library gives the graph for an instance.
    inputs_differ: Callable[[Tensors, Tensors], str | None]
    answer: Callable[[Any], Any] | None = None  # None if the library cannot run the model.
    answers_differ: Callable[[Any, Any], str | None] = scores_differ
    # The request's parameters under which haizen answers the cases. The default asks for every label.
    parameters: Mapping[str, Any] = field(default_factory=lambda: {"top_k": EVERY_LABEL})
