"""How long to wait before trying again."""

import random
from collections.abc import Iterator


def delays(longest: float = 60.0) -> Iterator[float]:
    """They double, and vary, so that a fleet does not come back in step."""
    ceiling = 0.5
    while True:
        yield random.uniform(ceiling / 2, ceiling)
        ceiling = min(2 * ceiling, longest)
