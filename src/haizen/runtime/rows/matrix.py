"""Rows as the one float64 matrix that every graph of rows takes."""

from collections.abc import Sequence

import numpy as np

from haizen.core.columns import Column, Row
from haizen.core.tensors import Array
from haizen.modalities.table.number_rows import NumberRows

INPUT, OUTPUT = "rows", "answers"


def to_matrix(rows: Sequence[Row], columns: Sequence[Column]) -> Array:
    """A missing value is NaN, a category is its position, and an unseen one comes after the last."""
    if isinstance(rows, NumberRows):
        return rows.matrix
    coded = [(position, column.codes) for position, column in enumerate(columns) if column.categories]
    if not coded:
        return np.array(rows, np.float64)
    table = [list(row) for row in rows]
    for position, codes in coded:
        for row in table:
            if row[position] is not None:
                row[position] = codes.get(row[position], len(codes))
    return np.array(table, np.float64)
