"""A graph as it is: named arrays in, named arrays out."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from haizen.core.predictor import Signature
from haizen.core.settings import AgreeOn
from haizen.core.tensors import Array, Tensors, TensorSpec
from haizen.tasks.base import Prepared, Task
from haizen.tasks.common.classes.leads import logarithms, top_lead
from haizen.tasks.common.classes.scores import activated
from haizen.tasks.common.vectors import COSINE_AGREEMENT, MIN_COSINE
from haizen.tasks.compiling import TaskCompiler
from haizen.tasks.tensors.config import TensorsConfig

_TOLERANCE = 0.02
_ROUNDING = 0.02  # A softmax in bfloat16 sums to 1 within this.
_WORDS = {
    "numbers": f"outputs within {_TOLERANCE:.0%}",
    "top-1": "same top-1 class",
    "cosine": COSINE_AGREEMENT,
}


class BareTensors(Task[TensorsConfig]):
    config_type = TensorsConfig

    def __init__(self, config: TensorsConfig, graph: Signature, folder: Path) -> None:
        super().__init__(config, graph, folder)
        self.signature, agree_on = graph, config.agree_on
        kinds = dict.fromkeys(agree_on.get(spec.name, "numbers") for spec in graph.outputs)
        self.agreement = ", and ".join(_WORDS[kind] for kind in kinds or ["numbers"])
        self.ranks = list(kinds) == ["top-1"] and all(map(_has_classes, graph.outputs))

    @staticmethod
    def compiler() -> TaskCompiler[Any]:
        from haizen.tasks.tensors.compiling import TensorsCompiler

        return TensorsCompiler()

    def prepare(self, instance: Tensors, parameters: Mapping[str, Any], notices: dict[str, str]) -> Prepared:
        return Prepared(instance)

    def read(self, feeds: Tensors, outputs: Tensors) -> Tensors:
        return {spec.name: outputs[spec.name] for spec in self.signature.outputs}

    def present(self, numbers: Tensors, parameters: Mapping[str, Any], context: Any) -> Tensors:
        return numbers

    def agrees(self, numbers: Tensors, reference: Tensors) -> bool:
        return all(
            _near(numbers[name], expected, self.config.agree_on.get(name, "numbers"))
            for name, expected in reference.items()
        )

    def lead(self, numbers: Tensors, answer: Tensors) -> float:
        leads = [_lead(numbers[name], each) for name, each in answer.items()]
        return float(np.min(leads))

    def scores(self, numbers: Tensors) -> Array | None:
        """A handler that ranks logits usually shows their softmax."""
        if not self.ranks or not all(each.size for each in numbers.values()):
            return None
        return np.concatenate([activated(_logits(each, each), "softmax") for each in numbers.values()], None)


def _has_classes(spec: TensorSpec) -> bool:
    return spec.dtype.startswith("float") and bool(spec.shape) and (spec.shape or ())[-1] != 1


def _logits(found: Array, answer: Array) -> Array:
    """Nothing says whether a bare graph ends in a softmax, so each row of `answer` has to show it."""
    is_a_softmax = (answer.min(axis=-1) >= 0) & (np.abs(answer.sum(axis=-1) - 1) <= _ROUNDING)
    return np.where(is_a_softmax[..., None], logarithms(found), found) if is_a_softmax.any() else found


def _lead(found: Array, answer: Array) -> float:
    if found.shape != answer.shape or answer.shape[-1] < 2:
        return 0.0  # There are no classes to compare after all, so only float32 is known to agree.
    return top_lead(_logits(found, answer), answer)


def bare_task(graph: Signature) -> BareTensors:
    return BareTensors(TensorsConfig(), graph, Path())


def _near(actual: Array, expected: Array, kind: AgreeOn) -> bool:
    if actual.shape != expected.shape or expected.dtype.kind != "f":
        return np.array_equal(actual, expected)
    wide = expected.astype(np.float64)
    has_choices = wide.size and wide.shape[-1:] > (1,)
    if kind == "top-1" and has_choices:
        return not np.isnan(actual).any() and np.array_equal(actual.argmax(-1), wide.argmax(-1))
    if kind == "cosine" and has_choices:
        lengths = np.linalg.norm(actual, axis=-1) * np.linalg.norm(wide, axis=-1)
        return bool(((actual * wide).sum(-1) > MIN_COSINE * lengths).all())
    return bool(np.linalg.norm(actual - wide) <= _TOLERANCE * np.linalg.norm(wide))
