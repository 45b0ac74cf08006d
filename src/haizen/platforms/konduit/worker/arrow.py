"""Arrow tables, as rows."""

from types import ModuleType
from typing import Any

from haizen.core.errors import BadInput, MissingExtra, ModelError, one_line
from haizen.core.settings import MAX_INSTANCES
from haizen.serialization.bounds import check_count

_FILE_MAGIC = b"ARROW1"


def _pyarrow() -> ModuleType:
    try:
        import pyarrow
        import pyarrow.ipc
    except ImportError:
        raise MissingExtra("Arrow", "konduit") from None
    return pyarrow  # type: ignore[no-any-return]


def read_rows(data: bytes) -> list[dict[str, Any]]:
    """Reads a table in Arrow's file format or its stream format."""
    arrow = _pyarrow()
    try:
        table = (arrow.ipc.open_file if data.startswith(_FILE_MAGIC) else arrow.ipc.open_stream)(
            data
        ).read_all()
        table.validate(full=True)
    except (arrow.ArrowException, OSError, ValueError, MemoryError) as error:
        raise BadInput(f"the Arrow table cannot be read: {one_line(error)}") from None
    check_count(table.num_rows, MAX_INSTANCES, "rows")
    if len(set(table.column_names)) != table.num_columns:
        raise BadInput("two of the table's columns have one name")
    # pandas adds these columns for its index.
    index = [name for name in table.column_names if name.startswith("__index_level_")]
    return table.drop_columns(index).to_pylist()  # type: ignore[no-any-return]


def write_rows(rows: list[dict[str, Any]]) -> bytes:
    arrow = _pyarrow()
    # Arrow would keep only the columns of the first row.
    names = dict.fromkeys(name for row in rows for name in row)
    try:
        table, sink = (
            arrow.table({name: [row.get(name) for row in rows] for name in names}),
            arrow.BufferOutputStream(),
        )
    except (arrow.ArrowException, OverflowError) as error:
        raise ModelError(f"the answer does not fit an Arrow table: {one_line(error)}") from None
    with arrow.ipc.new_file(sink, table.schema) as writer:
        writer.write_table(table)
    return bytes(sink.getvalue())
