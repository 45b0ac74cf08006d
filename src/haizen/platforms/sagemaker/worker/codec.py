"""The bodies of /invocations. A bare graph reads them as SageMaker's TensorFlow container does."""

import contextlib
import functools
import os
import re
from typing import Any

from haizen.core.bare_graph import about_raw_input
from haizen.core.columns import BUILT_IN_XGBOOST_KEY
from haizen.core.errors import BadInput, HaizenError, UnsupportedMedia
from haizen.core.messages import Request, Result, Target, header, plain_error_result
from haizen.core.predictor import Call, Description, Signature
from haizen.modalities.table.bodies import header_in
from haizen.modalities.table.csv_layout import Expected
from haizen.modalities.table.csv_reader import CsvText
from haizen.modalities.table.csv_records import read_cells
from haizen.modalities.tensor.numpy_files import NPY_MAGIC, ZIP_MAGIC
from haizen.platforms.mlflow import bodies as mlflow
from haizen.platforms.sagemaker.worker.csv_replies import csv_encoder
from haizen.platforms.sagemaker.worker.media import (
    CSV,
    DEFAULT_ACCEPT,
    JSON,
    JSON_LINES,
    NPY,
    NPZ,
    UNDECLARED,
    media_type,
)
from haizen.protocols.native.worker.handlers import encode_reply
from haizen.protocols.tfserving.common import find_signature
from haizen.protocols.tfserving.worker.rest import decode_value, parse_request
from haizen.runtime.codec import Encode, codec_named
from haizen.serialization.bodies import charset_of
from haizen.serialization.bounds import MAX_GRAPH_INSTANCES, check_count
from haizen.serialization.json_arrays import JsonArray
from haizen.serialization.json_lines import read_json_values
from haizen.serialization.text import ascii_start, decode_text

_REQUEST_KEYS = {"instances", "inputs", "examples"}
_LINES_OF_ARRAYS = re.compile(rb"\][ \t\r]*\n\s*\[")
_OPENS_WITH_ROWS = re.compile(rb"\s*\[\s*\[")


class SageMakerCodec:
    def decode(self, request: Request, description: Description) -> tuple[Call, Encode]:
        columns = description.schemas.get(mlflow.COLUMNS_KEY)
        if columns is not None and mlflow.is_mlflows(request, columns):
            return Call(mlflow.SCORING, [request._replace(query=b"")], {}), encode_reply
        call, encode = self._decode(request, description)
        is_of_rows = call.signature.takes == "rows" and Target.of(request).method == "predict"
        wants_csv = is_of_rows and _reply_type(request, description) == CSV
        return call, csv_encoder(call, description) if wants_csv else encode

    def _decode(self, request: Request, description: Description) -> tuple[Call, Encode]:
        signature, method = description.signatures[0], Target.of(request).method
        request = request._replace(query=b"")
        if signature.takes == "request":
            return Call(signature, [request], {}, may_stream=True), encode_reply
        declared = header(request.headers, b"content-type")
        kind = media_type(declared.decode("latin-1"))
        is_numpy = kind in (NPY, NPZ, *UNDECLARED) and request.body.startswith((NPY_MAGIC, ZIP_MAGIC))
        if signature.takes == "rows" and kind in JSON_LINES:
            lines = read_json_values(decode_text(request.body))
            is_an_envelope = len(lines) == 1 and isinstance(lines[0], dict) and "instances" in lines[0]
            value = lines[0] if is_an_envelope else {"instances": lines}
            return decode_value(value, method, description, request.headers)
        if is_numpy or (signature.takes != "tensors" and method == "predict" and kind not in JSON_LINES):
            return codec_named("native").decode(request, description)
        if kind not in (JSON, CSV, *JSON_LINES, *UNDECLARED):
            refusal = UnsupportedMedia(
                f"Unsupported Media Type: {kind[:100]}; send {JSON}, {JSON_LINES[0]}, {CSV} or {NPY}"
            )
            raise about_raw_input(refusal, "image" in kind or kind == "text/plain")
        if kind == CSV:
            text = decode_text(request.body, charset_of(declared.lower()))
            signature = find_signature(description, "", over_grpc=False)
            value = {"instances": _csv_instances(text, header_in(declared.lower(), {}), signature)}
        else:
            value = _json_request(request.body, description)
        call, encode = decode_value(value, method, description, request.headers)
        return call, functools.partial(_as_accepted, encode, _first_accepted(request))

    def encode_error(self, error: HaizenError) -> Result:
        return plain_error_result(error)


def _first_accepted(request: Request) -> str:
    return media_type(header(request.headers, b"accept").decode("latin-1").partition(",")[0])


def _reply_type(request: Request, description: Description) -> str:
    """Picks a tabular model's reply type. If any is accepted, XGBoost's container echoes the request's."""
    accepted = _first_accepted(request)
    if accepted not in ("", "*/*") or not description.schemas.get(BUILT_IN_XGBOOST_KEY):
        return accepted
    sent = media_type(header(request.headers, b"content-type").decode("latin-1"))
    return media_type(os.environ.get(DEFAULT_ACCEPT, "")) or sent


def _json_request(body: bytes, description: Description) -> Any:
    if body.startswith(b"[") and b'"' not in body and _is_lines_of_arrays(body):
        # The lines are joined into one list, so that a large body can be parsed in pieces.
        with contextlib.suppress(BadInput):
            return parse_request(b'{"instances":[%s]}' % _LINES_OF_ARRAYS.sub(b"],[", body), description)
    try:
        values = [parse_request(body, description)]
    except BadInput:
        values = _json_lines(body)
    if not values:
        raise BadInput("JSON Parse error: The document is empty")
    if len(values) > 1:
        return {"instances": values}
    (value,) = values
    if isinstance(value, dict) and not _REQUEST_KEYS.isdisjoint(value):
        return value
    if isinstance(value, JsonArray):
        is_a_list_of_rows = bool(_OPENS_WITH_ROWS.match(body))
    else:
        is_a_list_of_rows = isinstance(value, list) and bool(value) and isinstance(value[0], list)
    return {"instances": value if is_a_list_of_rows else [value]}


def _json_lines(body: bytes) -> list[Any]:
    try:
        return read_json_values(decode_text(body))
    except BadInput as error:
        about_raw_input(error, ascii_start(body)[:1] not in (b"{", b"["))
        raise


def _is_lines_of_arrays(body: bytes) -> bool:
    """Whether each line is a whole array, as opposed to one array that lacks commas between its lines."""
    start = 0
    for count, found in enumerate(_LINES_OF_ARRAYS.finditer(body), 2):
        check_count(count, MAX_GRAPH_INSTANCES, "lines or more")
        if body.count(b"[", start, end := found.start() + 1) != body.count(b"]", start, end):
            return False
        start = end
    return start > 0


def _csv_instances(text: str, has_header: bool | None, signature: Signature) -> Any:
    """SageMaker's CSV has no header, so a first row that could be either is a record."""
    if len(signature.inputs) != 1:
        raise BadInput(f"CSV fills one input, but the model takes {', '.join(map(str, signature.inputs))}")
    (spec,) = signature.inputs
    keeps_its_column = spec.shape is not None and len(spec.shape) == 2 and not signature.has_loose_shapes
    rows = read_cells(CsvText(text, Expected.of(signature), has_header, if_unclear=False), spec.dtype)
    if len(rows[0]) > 1 or keeps_its_column:
        return rows
    return [row[0] for row in rows] if isinstance(rows, list) else rows[:, 0]


def _as_accepted(encode: Encode, first: str, call: Call, answers: list[Any]) -> Result:
    result = encode(call, answers)
    return result._replace(headers=[(b"content-type", first.encode())]) if first in JSON_LINES else result
