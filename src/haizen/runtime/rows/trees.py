"""A representation of decision trees that is independent of the library that trained them."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from haizen.core.tensors import Array

LEAF = -1
# A link maps the sum of the leaves to the answer. "binary" gives the probabilities of two classes.
Link = Literal["identity", "exp", "sigmoid", "binary", "softmax"]


@dataclass(frozen=True)
class Tree:
    """Each array has an item for each node, and the root is the first. A row goes left if x <= threshold."""

    left: Array  # LEAF for a leaf.
    right: Array
    feature: Array
    threshold: Array
    missing_goes_left: Array
    value: Array  # Either of shape [nodes], which adds to the sum at `target`, or of shape [nodes, targets].
    target: int = 0
    # For each categorical split, the codes that go left. Such a node's threshold is unused.
    members: dict[int, frozenset[int]] = field(default_factory=dict)

    def splits(self) -> Array:
        return np.flatnonzero(self.left != LEAF)


@dataclass(frozen=True)
class Ensemble:
    """A set of trees whose answer is link((sum of the leaves) / divisor + offset)."""

    trees: list[Tree]
    offset: Array  # One for each target.
    link: Link = "identity"
    divisor: float = 1.0
    reads_float32: bool = False  # The library rounds each feature to float32 before it compares.
    sums_in_float32: bool = False
    skips_sparse_zeros: bool = False  # The library treats what a sparse matrix omits as missing, not as zero.
