"""From each form of input to a row, or a list of rows."""

from typing import Any

from haizen.core.columns import Row
from haizen.core.modality import Conversion, Form
from haizen.core.predictor import Signature
from haizen.modalities.foreign_types import without_torch
from haizen.modalities.table.bodies import read_body
from haizen.modalities.table.row_values import to_instance


def _rows_from_blob(blob: bytes, signature: Signature) -> Row | list[Row]:
    rows, is_one = read_body(blob, b"", signature.columns, {})
    return rows[0] if is_one else list(rows)


def _rows_from_value(value: Any, signature: Signature) -> Row | list[Row]:
    return to_instance(value, signature.columns)


ROW_CONVERSIONS: dict[Form, Conversion] = {
    "blob": _rows_from_blob,
    "value": _rows_from_value,
    "arrays": _rows_from_value,
    "python": lambda given, signature: _rows_from_value(without_torch(given), signature),
}
