"""InferenceClient's tabular classification and regression."""

from typing import Any

from msgspec import field

from haizen.core.columns import Column
from haizen.core.errors import BadInput
from haizen.core.messages import Result
from haizen.core.predictor import Call, Signature
from haizen.core.settings import MAX_ROWS
from haizen.modalities.table.cells import read_cell
from haizen.modalities.table.row_values import each_row, places_by_name, places_by_position, row_of
from haizen.protocols.model_apis.common import Empty
from haizen.protocols.model_apis.worker.bodies import Body, as_body, json_reply
from haizen.runtime.codec import Encode
from haizen.serialization.bounds import check_count


class _Table(Body):
    table: dict[str, list[Any]]
    parameters: Body = field(default_factory=Body)  # The client sends it empty.


def decode_table(given: dict[str, Any], signature: Signature) -> tuple[Call, Encode]:
    table, columns = as_body(given, _Table).table, signature.columns
    lengths = {len(column) for column in table.values()}
    if len(lengths) > 1:
        raise BadInput("each column of the table needs one value for each row, but their lengths differ")
    if not any(lengths):
        raise Empty("the table has no rows")
    check_count(max(lengths), MAX_ROWS, "rows")
    cells = list(zip(*table.values(), strict=True))
    if not columns:
        return Call(signature, [(dict(zip(table, row, strict=True)),) for row in cells], {}), _encode
    # Columns that have no names go by position, as they do for a DataFrame.
    is_named = bool(columns[0].name)
    places = places_by_name(list(table), columns) if is_named else places_by_position(len(table), columns)
    rows = each_row(cells, lambda row: row_of(row, places, columns, _read))
    return Call(signature, list(rows), {"top_k": 1}), _encode


def _read(value: Any, column: Column) -> Any:
    """The client's own examples give numbers as strings, so those are read as the cells of a CSV file are."""
    is_spelled = isinstance(value, str) and column.kind in ("number", "integer", "boolean")
    return read_cell(value, column) if is_spelled else value


def _encode(call: Call, answers: list[Any]) -> Result:
    """A classifier gives each row's best label, and any other model each row's value."""
    is_a_classifier = call.signature.gives == "classes"
    return json_reply([each[0]["label"] for each in answers] if is_a_classifier else answers)
