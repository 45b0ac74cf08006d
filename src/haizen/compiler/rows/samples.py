"""--samples for a model of rows: CSV, JSON, JSON Lines or .npy."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from haizen.core.columns import Row
from haizen.core.errors import HaizenError, SetupError
from haizen.modalities.table.bodies import read_body
from haizen.modalities.table.csv_records import read_rows
from haizen.modalities.table.row_values import Columns, each_row, to_row
from haizen.modalities.tensor.numpy_files import read_numpy
from haizen.serialization.json_lines import read_json_values
from haizen.serialization.text import decode_text

_MAX_SAMPLES = 20_000


def read_samples(paths: Sequence[Path], columns: Columns) -> list[Row]:
    rows: list[Row] = []
    for path in paths:
        try:
            rows += _rows_in(path, columns)
        except HaizenError as error:
            raise SetupError(f"--samples: {path.name}: {error}") from None
    return rows[:: len(rows) // _MAX_SAMPLES + 1]


def float_types(paths: Sequence[Path]) -> set[str]:
    """Returns the float dtypes of the .npy files. `read_samples` must have accepted the files first."""
    arrays = [read_numpy(path.read_bytes()) for path in paths if path.suffix.lower() == ".npy"]
    return {each.dtype.name for each in arrays if isinstance(each, np.ndarray) and each.dtype.kind == "f"}


def _rows_in(path: Path, columns: Columns) -> Sequence[Row]:
    data, suffix = path.read_bytes(), path.suffix.lower()
    if suffix in (".csv", ".tsv"):
        # A table of samples usually has the answer beside the model's columns.
        return read_rows(decode_text(data), columns, ignores_others=True)
    if suffix in (".jsonl", ".ndjson"):
        return each_row(read_json_values(decode_text(data)), lambda value: to_row(value, columns))
    return read_body(data, b"", columns, {})[0]
