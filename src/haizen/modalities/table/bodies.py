"""The bodies of /predict for a model that takes rows."""

import contextlib
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from haizen.core.columns import Row
from haizen.core.errors import BadInput
from haizen.core.tensors import Array
from haizen.modalities.table.cells import read_cell
from haizen.modalities.table.csv_records import read_rows
from haizen.modalities.table.number_rows import take_only_numbers
from haizen.modalities.table.row_tensors import rows_in
from haizen.modalities.table.row_values import (
    Columns,
    each_row,
    is_table,
    name_like,
    places_by_name,
    row_of,
    to_row,
)
from haizen.modalities.tensor.numpy_files import NPY_MAGIC, ZIP_MAGIC, read_numpy
from haizen.serialization.bodies import (
    charset_of,
    check_instances,
    is_multipart,
    set_parameter,
    take_parameters,
)
from haizen.serialization.forms import Fields, check_it_is_no_form, read_form
from haizen.serialization.json_arrays import JsonArray
from haizen.serialization.json_bodies import parse_body
from haizen.serialization.multipart import parse_multipart
from haizen.serialization.text import ascii_start, decode_text, preview

_SETTINGS = ("top_k", "header")
# RFC 4180 defines this parameter of text/csv.
_HEADER_PARAMETER = re.compile(rb';\s*header\s*=\s*"?([^";\s]*)')
_HAS_HEADER = {"present": True, "absent": False}


def read_body(
    body: bytes, content_type: bytes, columns: Columns, parameters: dict[str, Any]
) -> tuple[Sequence[Row], bool]:
    """Returns the body's rows, and whether it was a single row, whose answer is then not put in a list."""
    declared = content_type.lower()
    if is_multipart(body, declared):
        body, declared = _only_file(body, content_type, parameters), b""
    if body.startswith((NPY_MAGIC, ZIP_MAGIC)):
        arrays = read_numpy(body)
        if isinstance(arrays, dict):
            return rows_in(arrays, columns), False
        rows = rows_in({"the array": arrays}, columns)
        return rows, arrays.ndim < 2 and len(rows) == 1
    # A CSV file may open with a quote, and a text with a bracket.
    opens_like_json = ascii_start(body)[:1] in (b"{", b"[") and b"csv" not in declared
    if opens_like_json or (
        (b"json" in declared or not columns) and len(columns) < 2 and b"csv" not in declared
    ):
        value = parse_body(body, lambda keys: keys in ((), ("instances",)) and take_only_numbers(columns))
        return _read_json(value, columns, parameters)
    if fields := read_form(body, declared, lambda name: name_like(name, [c.name for c in columns if c.name])):
        return [_row_in_a_form(fields, charset_of(declared), columns, parameters)], True
    if columns and columns[0].name:
        check_it_is_no_form(body, declared, columns[0].name)
    text = decode_text(body, charset_of(declared))
    return read_rows(text, columns, has_header=header_in(declared, parameters)), False


def header_in(declared: bytes, parameters: dict[str, Any]) -> bool | None:
    """Whether a CSV body has a header, if the request says."""
    if found := _HEADER_PARAMETER.search(declared):
        set_parameter(parameters, "header", found[1].decode(errors="replace"))
    if (given := parameters.get("header")) is not None and str(given) not in _HAS_HEADER:
        raise BadInput(f"header must be present or absent; got {preview(given)}")
    return _HAS_HEADER.get(given or "")


def _row_in_a_form(fields: Fields, charset: str, columns: Columns, parameters: dict[str, Any]) -> Row:
    names, cells = [], []
    for name, data in fields:
        if name == "top_k" and all(column.name != name for column in columns):
            set_parameter(parameters, name, decode_text(data, charset))
        else:
            names.append(name)
            cells.append(decode_text(data, charset))
    return row_of(cells, places_by_name(names, columns), columns, read_cell)


def _read_json(value: Any, columns: Columns, parameters: dict[str, Any]) -> tuple[Sequence[Row], bool]:
    is_an_envelope = (
        isinstance(value, dict)
        and "instances" in value
        and (isinstance(value["instances"], list | JsonArray) or all(c.name != "instances" for c in columns))
    )
    if is_an_envelope:
        take_parameters(value, "instances", parameters)
        value = value["instances"]
    if isinstance(value, JsonArray):
        with contextlib.suppress(
            BadInput, ValueError, TypeError, OverflowError
        ):  # The lists' own reader names the row and the column.
            table = value.read(_numbers_or_nulls)
            if table.ndim == 2:
                return rows_in({"the array": table}, columns), False
        value = value.tolist()
    if is_an_envelope:
        check_instances(value)
    elif not is_table(value, columns):
        return [to_row(value, columns)], True
    return each_row(value, lambda item: to_row(item, columns)), False


def _numbers_or_nulls(items: list[Any]) -> Array:
    """The only strings in a `JsonArray` spell NaN and the infinities, which NumPy reads as such."""
    return np.array(items, np.float64)


def _only_file(body: bytes, content_type: bytes, parameters: dict[str, Any]) -> bytes:
    parts = parse_multipart(body, content_type)
    for part in parts:
        if part.name in _SETTINGS and not part.is_file:
            set_parameter(parameters, part.name, part.data.decode(errors="replace"))
    files = [part for part in parts if part.is_file] or [part for part in parts if part.name not in _SETTINGS]
    if len(files) != 1:
        raise BadInput(f"the multipart body must have one file of rows; it has {len(files)} parts")
    return files[0].data
