"""A PFA engine, as a model of rows."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from haizen.core.columns import Answer, Column, Row
from haizen.runtime.rows.pfa import load_pfa


class PfaModel:
    library, extra = "pfa", ""
    scores_rows_apart = True
    answer: Answer = "value"
    labels: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    def __init__(self, path: Path) -> None:
        self._engine = load_pfa(path)
        self.columns = tuple(Column(name, kind) for name, kind in self._engine.columns or ())

    def score(self, rows: Sequence[Row]) -> list[Any]:
        names = [column.name for column in self.columns]
        return [self._engine.score(dict(zip(names, row, strict=True)) if names else row[0]) for row in rows]
