"""POST /predict for a handler that reads bodies and writes replies itself."""

import json
from typing import Any

from haizen.core.errors import BadInput
from haizen.core.messages import JSON_TYPE, Reply, Request, Result, header
from haizen.core.predictor import Call, Signature
from haizen.modalities.conversions import convert, convert_each
from haizen.runtime.codec import Encode
from haizen.serialization.bodies import as_value, check_instances, is_json, is_multipart
from haizen.serialization.json_bodies import parse_body

# Clients send these content types when the user has set none.
_UNDECLARED = (b"", b"application/x-www-form-urlencoded")


def decode_for_handler(request: Request, signature: Signature) -> tuple[Call, Encode]:
    content_type = header(request.headers, b"content-type").lower()
    value = _json_in(request.body, content_type) if not signature.reads_instances else None
    if signature.reads_instances and content_type in _UNDECLARED and is_json(request.body, b"", False):
        request = _with_headers_of(request, Request(request.body, [JSON_TYPE]))
    if isinstance(value, dict) and value.keys() == {"instances"}:
        check_instances(value["instances"])
        instances = convert_each(value["instances"], "value", signature)
        return Call(signature, [_with_headers_of(request, each) for each in instances], {}), _encode_all
    if isinstance(value, dict) and value.keys() == {"b64"}:
        request = _with_headers_of(request, convert(value, "value", signature))
    elif value is not None and content_type in _UNDECLARED:
        request = _with_headers_of(request, Request(request.body, [JSON_TYPE]))
    return Call(signature, [request._replace(query=b"")], {}, may_stream=True), encode_reply


def _json_in(body: bytes, content_type: bytes) -> Any:
    is_open_to_it = b"json" in content_type or content_type in _UNDECLARED
    if not is_open_to_it or is_multipart(body, content_type) or not is_json(body, content_type, False):
        return None
    try:
        return parse_body(body)
    except BadInput:
        return None  # The handler decides what to do with invalid JSON.


def _with_headers_of(outer: Request, inner: Request) -> Request:
    kept = [pair for pair in outer.headers if pair[0] not in (b"content-type", b"content-length")]
    return inner._replace(headers=kept + inner.headers)


def encode_reply(call: Call, answers: list[Reply]) -> Result:
    status, headers, body, media_type = answers[0]
    return Result(
        status,
        headers if header(headers, b"content-type") else [*headers, (b"content-type", media_type)],
        body,
    )


def _encode_all(call: Call, answers: list[Reply]) -> Result:
    for reply in answers:
        if reply.status >= 300:  # The handler's own refusal must not pass for a prediction.
            return encode_reply(call, [reply])
    values = [
        as_value(each.body, header(each.headers, b"content-type") or each.media_type) for each in answers
    ]
    return Result(200, [JSON_TYPE], json.dumps({"predictions": values}).encode() + b"\n")
