"""Decision trees, apart from the library that grew them."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from haizen.core.tensors import Array

LEAF = -1
# From the sum of the leaves to the answer. "binary" is the probabilities of two classes.
Link = Literal["identity", "exp", "sigmoid", "binary", "softmax"]


@dataclass(frozen=True)
class Tree:
    """Each array has an item for each node, and the root is the first. A row goes left if x <= threshold."""

    left: Array  # LEAF for a leaf.
    right: Array
    feature: Array
    threshold: Array
    missing_goes_left: Array
    value: Array  # [nodes], which adds to the sum at `target`, or [nodes, targets].
    target: int = 0
    # For a split on a category's code, in place of its threshold: those that go left.
    members: dict[int, frozenset[int]] = field(default_factory=dict)

    def splits(self) -> Array:
        return np.flatnonzero(self.left != LEAF)


@dataclass(frozen=True)
class Ensemble:
    """Its answer is link((sum of the leaves) / divisor + offset)."""

    trees: list[Tree]
    offset: Array  # One for each target.
    link: Link = "identity"
    divisor: float = 1.0
    reads_float32: bool = False  # It rounds each feature before it compares.
    sums_in_float32: bool = False
    skips_sparse_zeros: bool = False  # What a sparse matrix leaves out is missing to it, and not zero.
