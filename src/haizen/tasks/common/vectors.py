"""What the tasks that answer with a vector share."""

import numpy as np

from haizen.core.tensors import Array, TensorSpec

EMBEDDING_OUTPUT = TensorSpec("embedding", "float32", (None, None))
MIN_COSINE = 0.99
COSINE_AGREEMENT = f"cosine similarity of {MIN_COSINE} or more"


def vectors_agree(vector: Array, expected: Array) -> bool:
    return bool(vector @ expected >= MIN_COSINE * np.linalg.norm(vector) * np.linalg.norm(expected))


def length_of(vector: Array) -> float:
    """Returns what to divide a vector by to normalise it. As in PyTorch, a vector of zeros stays as it is."""
    return max(float(np.sqrt(vector.dot(vector))), 1e-12)
