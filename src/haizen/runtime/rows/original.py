"""A model of rows, in its own library."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from haizen.core.columns import Answer, Column, Row


class Ranked(NamedTuple):
    """A classifier's answer. `best` is its own decision, which need not have the highest score."""

    scores: list[float]
    best: int


class Original(Protocol):
    library: str  # As the report names it.
    extra: str  # Of haizen's, that brings the library.
    columns: tuple[Column, ...]  # With none, a row is one value of any kind.
    answer: Answer
    labels: tuple[str, ...]
    notes: tuple[str, ...]
    # Its format says that each row is scored by itself, so there is nothing to find out by asking it.
    scores_rows_apart: bool

    def score(self, rows: Sequence[Row]) -> list[Any]:
        """One answer for each row: a Ranked for classes, and otherwise a JSON-like value.

        Raises BadInput if it refuses a row. It is called from one thread at a time.
        """
        ...


class NotConvertible(Exception):
    """Why the model stays with its own library, as a clause for the report."""
