"""Synthetic rows, on which a model and its graph are compared."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from haizen.core.columns import Column, Row

_SCALES = (1e-3, 0.1, 1.0, 1.0, 1.0, 10.0, 100.0, 1e4)
_WORDS = ("the", "price of rice", "Good morning!", "no 7")
_CODES = 300  # An integer column holds category codes whose number is not recorded, so this many are tried.


def unseen_value(column: Column) -> Any:
    if column.kind in ("text", "value"):
        return "never seen: " + max(map(str, column.categories), key=len, default="")
    return max(map(float, column.categories), default=0) + 1


def with_value(row: Row, position: int, value: Any) -> Row:
    return (*row[:position], value, *row[position + 1 :])


def random_rows(
    columns: Sequence[Column], count: int, scales: Sequence[float] = _SCALES, is_signed: bool = True
) -> list[Row]:
    """Returns rows that are the same on every call.

    Each row has its own scale, and with enough rows every category occurs.
    """
    random = np.random.default_rng(0)
    scale = np.resize(scales, count)
    listed: list[Sequence[Any]] = []
    for column in columns:
        if not column.is_used:
            listed.append([None] * count)
        elif column.kind == "number" and not column.categories:
            numbers = random.standard_normal(count) * scale * (random.random(count) > 0.05)
            listed.append((numbers if is_signed else np.abs(numbers)).tolist())
        else:
            choices = column.categories or _choices(column, is_signed, count)
            listed.append([choices[each % len(choices)] for each in random.permutation(count).tolist()])
    return list(zip(*listed, strict=True))


def _choices(column: Column, is_signed: bool, count: int) -> Sequence[Any]:
    if column.kind == "integer":
        few = range(-is_signed, 12)
        return [*few] * (count // 2 // len(few) + 1) + [*range(_CODES)]
    return _WORDS if column.kind == "text" else (False, True) if column.kind == "boolean" else (1.0, 2.0)


def with_each_changed(rows: Sequence[Row], values: dict[int, Any]) -> list[Row]:
    """Returns rows that each have one of `values` at its position. Every other row has a second one too."""
    random, places = np.random.default_rng(0), list(values)
    changed = []
    for number in range(max(len(rows), 2 * len(places)) if places else 0):
        row = rows[number % len(rows)]
        for place in (places[number // 2 % len(places)], *random.choice(places, number % 2).tolist()):
            row = with_value(row, place, values[place])
        changed.append(row)
    return changed
