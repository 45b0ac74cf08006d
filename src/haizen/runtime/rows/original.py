"""A model of rows, in its own library."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from haizen.core.columns import Answer, Column, Row


class Ranked(NamedTuple):
    """A classifier's answer. `best` is its own decision, which need not have the highest score."""

    scores: list[float]
    best: int


class Original(Protocol):
    library: str  # The library's name, as the report shows it.
    extra: str  # The haizen extra that installs the library.
    columns: tuple[Column, ...]  # If this is empty, a row is one value of any kind.
    answer: Answer
    labels: tuple[str, ...]
    notes: tuple[str, ...]
    # True if the format guarantees that each row is scored independently, so the model need not be probed.
    scores_rows_apart: bool

    def score(self, rows: Sequence[Row]) -> list[Any]:
        """One answer for each row: a Ranked for classes, and otherwise a JSON-like value.

        Raises BadInput if it refuses a row. It is called from one thread at a time.
        """
        ...


class NotConvertible(Exception):
    """Raised when a model cannot be converted to a graph. The message is a clause for the report."""
