"""The bodies of /invocations. A bare graph reads them as SageMaker's TensorFlow container does."""

import functools
from typing import Any

from haizen.codecs.base import Encode, codec_named
from haizen.codecs.bodies import charset_of, notice_headers
from haizen.codecs.csv_writing import csv_line
from haizen.codecs.for_handlers import encode_reply
from haizen.codecs.numpy_files import NPY_MAGIC, ZIP_MAGIC
from haizen.codecs.tables import as_numbers, read_csv, read_json_values
from haizen.codecs.text import decode_text, parse_json
from haizen.core.errors import BadInput, HaizenError, UnsupportedMedia
from haizen.core.messages import Request, Result, Target, header, plain_error_result
from haizen.core.predictor import Call, Description, Signature
from haizen.platforms.sagemaker.worker.media import (
    CSV,
    JSON,
    JSON_LINES,
    NPY,
    NPZ,
    UNDECLARED,
    NotAcceptable,
    media_type,
)
from haizen.platforms.tfserving.wire import find_signature
from haizen.platforms.tfserving.worker.rest import decode_value

_REQUEST_KEYS = {"instances", "inputs", "examples"}


class SageMakerCodec:
    def decode(self, request: Request, description: Description) -> tuple[Call, Encode]:
        call, encode = self._decode(request, description)
        is_of_rows = call.signature.takes == "rows" and Target.of(request).method == "predict"
        return call, _rows_as_csv if is_of_rows and _first_accepted(request) == CSV else encode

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
            raise UnsupportedMedia(
                f"Unsupported Media Type: {kind[:100]}; send {JSON}, {JSON_LINES[0]}, {CSV} or {NPY}"
            )
        if kind == CSV:
            text = decode_text(request.body, charset_of(declared.lower()))
            value = {"instances": _csv_instances(text, find_signature(description, "", over_grpc=False))}
        else:
            value = _json_request(request.body)
        call, encode = decode_value(value, method, description, request.headers)
        return call, functools.partial(_as_accepted, encode, _first_accepted(request))

    def encode_error(self, error: HaizenError) -> Result:
        return plain_error_result(error)


def _first_accepted(request: Request) -> str:
    return media_type(header(request.headers, b"accept").decode("latin-1").partition(",")[0])


def _json_request(body: bytes) -> Any:
    try:
        values = [parse_json(body)]
    except BadInput:
        values = read_json_values(decode_text(body))
    if not values:
        raise BadInput("JSON Parse error: The document is empty")
    if len(values) > 1:
        return {"instances": values}
    (value,) = values
    if isinstance(value, dict) and not _REQUEST_KEYS.isdisjoint(value):
        return value
    is_a_list_of_rows = isinstance(value, list) and value and isinstance(value[0], list)
    return {"instances": value if is_a_list_of_rows else [value]}


def _csv_instances(text: str, signature: Signature) -> list[Any]:
    """The input's own type decides between strings and numbers, so that 007 stays a name."""
    rows: list[list[Any]] = read_csv(text)
    if len(signature.inputs) != 1:
        raise BadInput(f"CSV fills one input, but the model takes {', '.join(map(str, signature.inputs))}")
    (spec,) = signature.inputs
    rows = rows if spec.dtype == "object" else as_numbers(rows)
    keeps_its_column = spec.shape is not None and len(spec.shape) == 2 and not signature.has_loose_shapes
    return [row[0] for row in rows] if len(rows[0]) == 1 and not keeps_its_column else rows


def _rows_as_csv(call: Call, answers: list[Any]) -> Result:
    """A line for each row, with what the model's own `predict` gives."""
    lines = []
    for instance, answer in zip(call.instances, answers, strict=True):
        for each in answer if isinstance(instance, list) else [answer]:
            each = each[0]["label"] if call.signature.gives == "classes" else each
            lines.append(each if isinstance(each, list) else [each])
    if not all(isinstance(cell, str | int | float) for line in lines for cell in line):
        raise NotAcceptable(f"CSV cannot hold this model's answers; accept {JSON}")
    headers = [(b"content-type", CSV.encode()), *notice_headers(call)]
    return Result(200, headers, "".join(map(csv_line, lines)).encode())


def _as_accepted(encode: Encode, first: str, call: Call, answers: list[Any]) -> Result:
    result = encode(call, answers)
    return result._replace(headers=[(b"content-type", first.encode())]) if first in JSON_LINES else result
