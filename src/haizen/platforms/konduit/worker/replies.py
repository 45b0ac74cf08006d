"""Answers in the forms of Konduit's replies."""

import contextlib
import io
import json
import uuid
import zipfile
from typing import Any, NamedTuple

import numpy as np

from haizen.core.errors import BadInput
from haizen.core.messages import JSON_TYPE, Result
from haizen.core.predictor import Call
from haizen.core.tensors import Array, Tensors
from haizen.modalities.tensor.arrays import to_value
from haizen.modalities.tensor.nd4j import TYPE_NAMES, write_nd4j
from haizen.modalities.tensor.numpy_files import without_objects
from haizen.modalities.values import EncodedImage, as_array, to_json
from haizen.modalities.vectors import listed
from haizen.platforms.konduit.common import DEFAULT
from haizen.platforms.konduit.worker import arrow

_BINARY = b"content-type", b"application/octet-stream"
Row = dict[str, Any]


class Wanted(NamedTuple):
    format: str
    prediction_type: str
    output_name: str | None  # A Python step's only array is named this, and not after its variable.


def encode(wanted: Wanted, call: Call, answers: list[Any]) -> Result:
    rows = [each if isinstance(each, dict) and each else {DEFAULT: listed(each)} for each in answers]
    has_only_arrays = all(getattr(value, "ndim", 0) for row in rows for value in row.values())
    if wanted.format == "json" and not has_only_arrays:
        return _json(_scalar_rows(rows, may_hold_json=not call.signature.schema.instance))
    if wanted.format == "arrow":
        table = _rows_of(_tensors(rows)) if has_only_arrays else json.loads(to_json(rows))
        return Result(200, [_BINARY], arrow.write_rows(table))
    tensors = _tensors(rows)
    if wanted.output_name and len(tensors) == 1:
        tensors = {wanted.output_name: next(iter(tensors.values()))}
    if wanted.format == "json":
        batch = {"batchId": str(uuid.uuid4())}
        return _json(
            {name: batch | _described(array, wanted.prediction_type) for name, array in tensors.items()}
        )
    files = {
        name: (_npy if wanted.format == "numpy" else write_nd4j)(array) for name, array in tensors.items()
    }
    if len(files) == 1:
        return Result(200, [_BINARY], next(iter(files.values())))
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return Result(200, [(b"content-type", b"application/zip")], stream.getvalue())


def _json(value: Any) -> Result:
    return Result(200, [JSON_TYPE], to_json(value) + b"\n")


def _scalar_rows(rows: list[Row], may_hold_json: bool) -> Row | list[Row]:
    """A script's string of JSON goes out as that JSON, but a task's text, such as "[1]", stays text."""
    if len(rows) > 1 or not isinstance(next(iter(rows[0].values())), str):
        return rows
    return {name: _embedded(value) for name, value in rows[0].items()} if may_hold_json else rows[0]


def _embedded(value: Any) -> Any:
    if isinstance(value, str) and value.startswith(("{", "[")):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _tensors(rows: list[Row]) -> Tensors:
    """Joins the rows' arrays along their batch axis if its size is 1, and otherwise along a new one."""
    tensors = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        try:
            arrays = [_array_of(row[name]) for row in rows]
            are_batches = all(each.ndim > 1 and len(each) == 1 for each in arrays)
            joined = arrays[0] if len(arrays) == 1 else (np.concatenate if are_batches else np.stack)(arrays)
            if joined.dtype.hasobject and not all(isinstance(each, str | bytes) for each in joined.flat):
                raise ValueError
        except (ValueError, KeyError):
            raise BadInput(
                f"the output {name!r} does not form one array; ask for JSON, a row at a time"
            ) from None
        tensors[str(name)] = joined
    return tensors


def _array_of(value: Any) -> Array:
    if isinstance(value, EncodedImage):
        from PIL import Image

        value = Image.open(io.BytesIO(value))
    return np.asarray(value) if (array := as_array(value)) is None else array


def _rows_of(tensors: Tensors) -> list[Row]:
    if len({len(array) for array in tensors.values()}) > 1:
        return [{name: array.tolist() for name, array in tensors.items()}]
    columns = [array.tolist() for array in tensors.values()]
    return [dict(zip(tensors, row, strict=True)) for row in zip(*columns, strict=True)]


def _described(array: Array, prediction_type: str) -> Row:
    if prediction_type == "raw":
        other = "UTF8" if array.dtype.kind in "OSU" else array.dtype.name.upper()
        kind = TYPE_NAMES.get(array.dtype.name, other)
        return {"ndArray": {"dataType": kind, "shape": array.shape, "data": to_value(array.reshape(-1))}}
    if array.dtype.kind not in "iuf" or array.ndim > 2 or not array.size:
        raise BadInput(
            f"a {prediction_type} is a matrix of numbers, and this is {array.dtype} {list(array.shape)}"
        )
    matrix = np.atleast_2d(array)
    if prediction_type == "regression":
        return {"values": to_value(matrix)}
    # A single column holds the probability of the second class.
    decisions = matrix.argmax(axis=1) if matrix.shape[1] > 1 else (matrix[:, 0] > 0.5).astype(int)
    labels = [str(number) for number in range(max(matrix.shape[1], 2))]
    return {"decisions": decisions.tolist(), "probabilities": to_value(matrix), "labels": labels}


def _npy(array: Array) -> bytes:
    stream = io.BytesIO()
    np.save(stream, without_objects(array), allow_pickle=False)
    return stream.getvalue()
