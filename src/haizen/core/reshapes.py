"""A tensor that clients see in another shape than the graph does."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Reshape:
    """A size of -1 is any. Both shapes have as many of those, and they match in order."""

    name: str
    is_an_input: bool
    outer: tuple[int, ...]  # The clients'.
    inner: tuple[int, ...]  # The graph's.
