"""The media types that SageMaker's toolkits read and write by default."""

import contextlib
import io
import zipfile
from typing import Any

import numpy as np

from haizen.core.columns import Column
from haizen.core.errors import BadInput, HaizenError, ModelError, TooLarge, UnsupportedMedia, one_line
from haizen.core.settings import MB
from haizen.core.tensors import TensorSpec
from haizen.modalities.table.csv_layout import Expected
from haizen.modalities.table.csv_reader import CsvText
from haizen.modalities.table.csv_records import read_cells
from haizen.modalities.table.csv_writing import csv_line
from haizen.modalities.tensor.arrays import to_array
from haizen.modalities.tensor.numpy_files import NPY_MAGIC, read_numpy, without_objects
from haizen.modalities.values import as_array, to_json
from haizen.serialization.bounds import MAX_UNPACKED_BYTES
from haizen.serialization.json_arrays import JsonArray
from haizen.serialization.json_bodies import parse_body
from haizen.serialization.json_writing import write_json
from haizen.serialization.text import decode_text, preview

JSON, CSV, NPY, NPZ = "application/json", "text/csv", "application/x-npy", "application/x-npz"
JSON_LINES = ("application/jsonlines", "application/jsons", "application/jsonl", "application/x-ndjson")
# Clients send these content types when the user has set none.
UNDECLARED = ("", "application/x-www-form-urlencoded")
DEFAULT_ACCEPT = "SAGEMAKER_DEFAULT_INVOCATIONS_ACCEPT"  # The variable that stands in for an Accept header.


class NotAcceptable(HaizenError):
    status = 406
    code = "not_acceptable"


def media_type(declared: str) -> str:
    return declared.partition(";")[0].strip().lower()


def decode(body: str | bytes, content_type: str, dtype: str | None = None) -> Any:
    """Returns an array or a SciPy sparse matrix. Without `dtype`, JSON and CSV may hold strings."""
    kind, data = media_type(content_type), body.encode() if isinstance(body, str) else bytes(body)
    if kind in UNDECLARED:
        kind = NPY if data.startswith(NPY_MAGIC) else JSON
    if kind in (NPY, NPZ):
        found = read_numpy(data)  # This refuses pickles, and sizes that exceed the body.
        return _sparse(data) if isinstance(found, dict) else found.copy()
    if kind not in (JSON, CSV):
        raise UnsupportedMedia(f"Unsupported Media Type: {kind[:100]}; send {JSON}, {CSV}, {NPY} or {NPZ}")
    if kind == CSV and dtype:
        table = CsvText(decode_text(data), Expected([Column("")]), if_unclear=False)
        return to_array(read_cells(table, dtype), TensorSpec("body", dtype, None))
    if kind == JSON:
        value = parse_body(data, lambda keys: bool(dtype) and keys in ((), ("instances",), ("inputs",)))
    else:  # A handler that asks for the cells as they are gets every line, as it does from the toolkit.
        table = CsvText(decode_text(data), Expected([Column("", "value")]), has_header=False, delimiter=",")
        value = read_cells(table, "object")
        with contextlib.suppress(BadInput):
            value = read_cells(table, "int64")
    if isinstance(value, dict) and len(value) == 1:
        value = value.get("instances", value.get("inputs", value))
    if not isinstance(value, list | JsonArray | int | float) and dtype:
        raise BadInput(f"expected a list of numbers; got {preview(value)}")
    if dtype:
        return to_array(value, TensorSpec("body", dtype, None))
    try:
        if b'"' in data or (kind == CSV and isinstance(value[0][0], str)):
            _check_widened(np.array(value, object).ravel())
        return np.array(value)
    except ValueError:
        raise BadInput("the body has lists of unequal length or depth") from None


def _check_widened(items: Any) -> None:
    """Limits an array of strings, where NumPy pads each to the longest at four bytes a character."""
    longest = max((len(item) for item in items if isinstance(item, str)), default=0)
    if 4 * longest * len(items) > MAX_UNPACKED_BYTES:
        raise TooLarge(f"as an array of strings, the body fills more than {MAX_UNPACKED_BYTES // MB} MB")


def _sparse(data: bytes) -> Any:
    import scipy.sparse

    try:
        matrix = scipy.sparse.load_npz(io.BytesIO(data))
        if hasattr(matrix, "check_format"):
            matrix.check_format()  # An index out of range would reach native code.
    except (ValueError, KeyError, TypeError, NotImplementedError, zipfile.BadZipFile) as error:
        raise BadInput(f"the .npz file is not a SciPy sparse matrix: {one_line(error)}") from None
    return matrix


def accepted(accept: str) -> str:
    for kind in map(media_type, accept.split(",")):
        if kind in (JSON, CSV, NPY, "*/*", "application/*"):
            return JSON if "*" in kind else kind
    raise NotAcceptable(f"cannot answer in {accept[:100]!r}; accept {JSON}, {CSV} or {NPY}")


def encode(prediction: Any, content_type: str) -> bytes:
    kind = accepted(content_type)
    if kind == JSON:
        value = prediction.to_numpy() if hasattr(prediction, "to_numpy") else prediction
        return write_json(value if (array := as_array(value)) is None else array, to_json, end=b"")
    array = as_array(prediction)
    array = np.asarray(prediction) if array is None else array
    if array.dtype.hasobject and not all(isinstance(item, str) for item in array.flat):
        raise ModelError(f"the model's answer, a {type(prediction).__name__}, cannot be sent as {kind}")
    if kind == CSV:
        if array.ndim > 2:
            raise NotAcceptable(f"the answer has shape {list(array.shape)}, which CSV cannot hold")
        return "".join(map(csv_line, array.reshape(len(array) if array.ndim else 1, -1).tolist())).encode()
    stream = io.BytesIO()
    np.save(stream, without_objects(array), allow_pickle=False)
    return stream.getvalue()
