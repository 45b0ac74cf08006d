"""A graph of rows, run by ONNX Runtime. It needs none of the model's own libraries."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from haizen.core.columns import Answer, Column, Row
from haizen.core.tensors import Array
from haizen.runtime.engines.onnxruntime import OnnxRuntime
from haizen.runtime.rows.matrix import INPUT, OUTPUT, to_matrix
from haizen.runtime.rows.original import Ranked


class GraphScorer:
    def __init__(self, path: Path, columns: Sequence[Column], answer: Answer) -> None:
        self.columns, self._answer = columns, answer
        # The graph runs unoptimised on one thread, because the optimiser reorders arithmetic and several
        # threads would sum the trees in another order.
        self._session = OnnxRuntime().load(path, "reference", threads=1, streams=1, shapes=None)

    def run(self, matrix: Array) -> Array:
        return self._session.run({INPUT: matrix})[OUTPUT].reshape(len(matrix), -1)

    def answers(self, matrix: Array) -> list[Any]:
        numbers = self.run(matrix)
        if self._answer == "classes":
            return list(map(Ranked, numbers.tolist(), numbers.argmax(axis=1).tolist()))
        if self._answer == "numbers":
            return list(numbers.tolist())
        return list(numbers[:, 0].astype(np.int64 if self._answer == "integer" else np.float64).tolist())

    def score(self, rows: Sequence[Row]) -> list[Any]:
        return self.answers(to_matrix(rows, self.columns))


def numbers_of(answers: Sequence[Any]) -> Array:
    """Converts the original model's answers to the matrix that its graph would give."""
    listed = [each.scores if isinstance(each, Ranked) else each for each in answers]
    return np.array(listed, np.float64).reshape(len(answers), -1)


def agreeing(found: Array, expected: Array, tolerance: float) -> Array:
    """Returns, for each row, whether its numbers agree.

    The allowed error is `tolerance` times the sum of the row's magnitude and the median magnitude of all
    rows.
    """
    if found.shape != expected.shape:
        return np.zeros(len(expected), bool)
    sizes = np.abs(np.where(np.isfinite(expected), expected, 0)).max(axis=1, keepdims=True)
    with np.errstate(invalid="ignore"):
        is_close = np.abs(found - expected) <= tolerance * (sizes + np.median(sizes))
    return np.asarray((is_close | (~np.isfinite(found) & ~np.isfinite(expected))).all(axis=1))
