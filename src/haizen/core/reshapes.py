"""A tensor that clients see in another shape than the graph does."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Reshape:
    """A size of -1 matches any size. Both shapes have the same number of those, and they pair up in order."""

    name: str
    is_an_input: bool
    outer: tuple[int, ...]  # The shape that clients see.
    inner: tuple[int, ...]  # The shape that the graph has.
