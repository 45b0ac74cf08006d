"""An instance is a Row, or a list of rows, whose answer is a list too."""

from collections.abc import Mapping

from haizen.core.columns import Column
from haizen.core.modality import Conversion, Form, Modality
from haizen.core.predictor import Signature
from haizen.core.settings import MAX_ROWS
from haizen.core.task_schema import STRING, Schema, array_of, object_of, strings
from haizen.core.tensors import TensorSpec

_TABLE = "input"  # The input's name when the columns have no names. Clients may use any other name too.
_COLUMN_TYPES = {"number": "float64", "integer": "int64", "boolean": "bool"}


class TableRows(Modality):
    noun = "rows"
    fields = ()
    is_one_value = is_a_file = False
    most_instances = MAX_ROWS
    long_bytes = 64_000

    def conversions(self) -> Mapping[Form, Conversion]:
        from haizen.modalities.table.conversions import ROW_CONVERSIONS

        return ROW_CONVERSIONS

    def tensor_inputs(self, signature: Signature) -> tuple[TensorSpec, ...]:
        return _of_columns(signature.columns)

    def bodies(self, signature: Signature) -> dict[str, Schema]:
        row = _row(signature.columns)
        return {
            "application/json": {"anyOf": [row, array_of(row), object_of(instances=array_of(row))]},
            "text/csv": STRING,
        }


def _of_columns(columns: tuple[Column, ...]) -> tuple[TensorSpec, ...]:
    if not columns:
        return (strings(_TABLE),)
    if not columns[0].name:
        is_numeric = all(each.kind in _COLUMN_TYPES or not each.is_used for each in columns)
        return (TensorSpec(_TABLE, "float64" if is_numeric else "object", (None, len(columns))),)
    return tuple(
        TensorSpec(each.name, _COLUMN_TYPES.get(each.kind, "object"), (None,))
        for each in columns
        if each.is_used
    )


def _row(columns: tuple[Column, ...]) -> Schema:
    if not columns:
        return {}
    listed = {"type": "array", "prefixItems": list(map(_cell, columns)), "maxItems": len(columns)}
    if not columns[0].name:
        return listed
    required = [each.name for each in columns if each.is_used]
    return {
        "anyOf": [object_of(**{each.name: _cell(each) for each in columns}) | {"required": required}, listed]
    }


def _cell(column: Column) -> Schema:
    if column.kind == "value" or not column.is_used:
        return {}
    if not column.takes_unseen:
        return {"enum": [*column.categories, *[None] * column.takes_missing]}
    kind = "string" if column.kind == "text" else column.kind
    return {"type": [kind, "null"] if column.takes_missing else kind}
