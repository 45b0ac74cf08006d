"""Compare builds of a masked language model without keeping a score for its whole vocabulary."""

import math
from collections.abc import Sequence

import numpy as np

from haizen.core.tensors import Tensors
from haizen.tasks.comparator import Comparator


class PeakComparator(Comparator):
    """Lays the vocabulary out as a square, and keeps the largest logit of each row and of each column.

    That is 1,000 numbers in place of XLM-RoBERTa's 250,000. They still say which token is best and by how
    much, and unlike a list of the best tokens they do not jump when two tokens tie.
    """

    def kept(self, numbers: Tensors) -> Tensors:
        if "logits" not in numbers:
            return numbers
        logits = numbers["logits"]
        width = math.isqrt(len(logits))
        square = np.pad(logits, (0, -len(logits) % width), constant_values=-np.inf).reshape(-1, width)
        with np.errstate(invalid="ignore"):
            # With the softmax's total, the peaks also give their tokens' scores.
            total = logits.max() + np.log(np.exp(logits - logits.max()).sum(keepdims=True))
        return {"rows": square.max(axis=1), "columns": square.max(axis=0), "total": total}

    def difference(self, actual: Tensors, expected: Tensors) -> str | None:
        return super().difference(self.kept(actual), self.kept(expected))

    def error(self, actual: Sequence[Tensors], expected: Sequence[Tensors]) -> float:
        return super().error(list(map(self.kept, actual)), list(map(self.kept, expected)))

    def best(self, numbers: Tensors) -> tuple[int, float]:
        """Returns the best token, and how far its logit is above the next."""
        rows, columns = (self.kept(numbers)[name] for name in ("rows", "columns"))
        # The best token is the peak of both a row and a column, and the next is that of another of either.
        peaks = np.sort(np.concatenate([rows, columns]))
        return int(rows.argmax()) * len(columns) + int(columns.argmax()), float(peaks[-1] - peaks[-3])
