"""A graph as it is: named arrays in, named arrays out."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from haizen.core.predictor import Signature
from haizen.core.tensors import Array, Tensors

_TOLERANCE = 0.02


class BareTensors:
    padding: Mapping[str, int] | None = None
    agreement = f"outputs within {_TOLERANCE:.0%}"

    def __init__(self, graph: Signature) -> None:
        self.signature = graph

    def prepare(self, instance: Tensors, notices: dict[str, str]) -> Tensors:
        return instance

    def read(self, feeds: Tensors, outputs: Tensors) -> Tensors:
        return {spec.name: outputs[spec.name] for spec in self.signature.outputs}

    def present(self, numbers: Tensors, parameters: Mapping[str, Any]) -> Tensors:
        return numbers

    def agrees(self, numbers: Tensors, reference: Tensors) -> bool:
        return all(_near(numbers[name], expected) for name, expected in reference.items())


def _near(actual: Array, expected: Array) -> bool:
    if actual.shape != expected.shape or expected.dtype.kind != "f":
        return np.array_equal(actual, expected)
    wide = expected.astype(np.float64)
    return bool(np.linalg.norm(actual - wide) <= _TOLERANCE * np.linalg.norm(wide))
