"""What XGBoost's and LightGBM's models have in common."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from haizen.core.columns import Answer, Column, Row
from haizen.core.tensors import Array
from haizen.runtime.rows.estimator import Estimator
from haizen.runtime.rows.matrix import to_matrix
from haizen.runtime.rows.original import Ranked


class Booster(Estimator, ABC):
    """A boosted model. `model` is the library's own booster, or its scikit-learn wrapper."""

    def __init__(self, model: Any, columns: Sequence[Column], classes: int) -> None:
        self.model, self.columns = model, tuple(columns)
        self._is_wrapped = hasattr(model, "get_params")
        self.labels = tuple(map(str, range(classes)))
        if self._is_wrapped:
            self.labels = tuple(map(str, np.asarray(getattr(model, "classes_", ())).tolist()))
        self.answer: Answer = "classes" if self.labels else "number"

    def features(self, rows: Sequence[Row]) -> Any:
        """Passes categories as fixed codes, so that a row's codes do not depend on the rest of its batch."""
        return to_matrix(rows, self.columns)

    def _score(self, features: Any) -> list[Any]:
        if self._is_wrapped:
            return super()._score(features)
        numbers = self._predict(features)
        if not self.labels:
            return list(numbers.tolist())
        scores = np.column_stack([1 - numbers, numbers]) if numbers.ndim == 1 else numbers
        return list(map(Ranked, scores.tolist(), scores.argmax(axis=1).tolist()))

    @abstractmethod
    def _predict(self, matrix: Array) -> Array:
        """Returns the bare booster's predictions, which must be probabilities if it has classes."""
