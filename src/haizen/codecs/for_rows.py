"""The bodies of /predict for a model that takes rows."""

import json
from typing import Any

from haizen.codecs.bodies import charset_of, check_instances, is_multipart, take_parameters
from haizen.codecs.bounds import check_json
from haizen.codecs.multipart import parse_multipart
from haizen.codecs.numpy_files import NPY_MAGIC, ZIP_MAGIC, read_numpy
from haizen.codecs.row_csv import read_rows
from haizen.codecs.row_tensors import rows_in
from haizen.codecs.row_values import Columns, each_row, is_table, to_row
from haizen.codecs.text import ascii_start, decode_text, json_text, reading_json
from haizen.core.columns import Row
from haizen.core.errors import BadInput


def read_body(
    body: bytes, content_type: bytes, columns: Columns, parameters: dict[str, Any]
) -> tuple[list[Row], bool]:
    """Its rows, and whether it is one bare row, whose answer goes back bare too."""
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
        return _read_json(parse_rows(body), columns, parameters)
    return read_rows(decode_text(body, charset_of(declared)), columns), False


def parse_rows(body: bytes) -> Any:
    """JSON in which no key is given twice, since either value might be the one that was meant."""
    check_json(body)
    with reading_json():
        return _decode(json_text(body))


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    seen: dict[str, Any] = {}
    for name, value in pairs:
        if name in seen:
            raise BadInput(f"column {name[:60]!r} is given twice")
        seen[name] = value
    return seen


_decode = json.JSONDecoder(object_pairs_hook=_without_repeats).decode


def _read_json(value: Any, columns: Columns, parameters: dict[str, Any]) -> tuple[list[Row], bool]:
    is_an_envelope = isinstance(value, dict) and "instances" in value
    if is_an_envelope and (
        isinstance(value["instances"], list) or all(c.name != "instances" for c in columns)
    ):
        take_parameters(value, "instances", parameters)
        check_instances(value := value["instances"])
    elif not is_table(value, columns):
        return [to_row(value, columns)], True
    return each_row(value, lambda item: to_row(item, columns)), False


def _only_file(body: bytes, content_type: bytes, parameters: dict[str, Any]) -> bytes:
    parts = parse_multipart(body, content_type)
    parameters |= {part.name: part.data.decode(errors="replace") for part in parts if part.name == "top_k"}
    files = [part for part in parts if part.is_file] or [part for part in parts if part.name != "top_k"]
    if len(files) != 1:
        raise BadInput(f"the multipart body must have one file of rows; it has {len(files)} parts")
    return files[0].data
