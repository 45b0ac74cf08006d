"""How long to wait before trying again."""

import random
from collections.abc import Iterator


def delays(longest: float = 60.0) -> Iterator[float]:
    """Yields delays that double, with jitter so that a fleet's devices do not all retry at once."""
    ceiling = 0.5
    while True:
        yield random.uniform(ceiling / 2, ceiling)
        ceiling = min(2 * ceiling, longest)
