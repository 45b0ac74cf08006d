"""POST /predict for a Python function. docs/models/python.md describes each form.

This codec gives arguments by name, as JSON values or as the bytes of a body, a form field or a query
parameter. The predictor knows their types, and converts them.
"""

import functools
import re
from typing import Any

from haizen.core.errors import BadInput
from haizen.core.messages import EVENT_STREAM, JSON_TYPE, Request, Result, header
from haizen.core.predictor import END_OF_STREAM, Call, Chunk, Signature
from haizen.modalities.conversions import convert, convert_each
from haizen.modalities.image.modality import image_in_a_form
from haizen.modalities.values import as_file, to_json
from haizen.runtime.codec import Encode
from haizen.serialization.bodies import (
    charset_of,
    check_instances,
    is_json,
    is_multipart,
    take_parameters,
)
from haizen.serialization.forms import check_it_is_no_form, form_fields, once_each, read_form
from haizen.serialization.json_bodies import parse_body
from haizen.serialization.json_writing import write_json
from haizen.serialization.multipart import parse_multipart
from haizen.serialization.text import decode_text

_TEXT = b"text/plain; charset=utf-8"
# The second header stops nginx from buffering the chunks.
_UNBUFFERED = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]
_LINE_END = re.compile(rb"\r\n|\r|\n")

Arguments = dict[str, Any]


def decode_for_function(request: Request, signature: Signature) -> tuple[Call, Encode]:
    content_type, accept = header(request.headers, b"content-type"), header(request.headers, b"accept")
    shared = once_each(form_fields(request.query)) if request.query else {}
    # A function of one argument has no setting to misspell, so other query parameters are ignored.
    if len(signature.parameters) == 1:
        heeded = (signature.parameters[0].name, *signature.refused_settings)
        shared = {name: value for name, value in shared.items() if name in heeded}
    read = _read(request.body, content_type, signature, shared)
    instances = read if isinstance(read, list) else [read]
    if shared:
        instances = [once_each([*each.items(), *shared.items()]) for each in instances]
    if isinstance(read, list):
        return Call(signature, instances, {}), _encode_predictions
    wants_json = b"application/json" in accept or (b"json" in content_type.lower() and b"text/" not in accept)
    encode = functools.partial(_encode, wants_json, EVENT_STREAM in accept)
    return Call(signature, instances, {}, may_stream=True), encode


def _read(
    body: bytes, content_type: bytes, signature: Signature, shared: Arguments
) -> Arguments | list[Arguments]:
    """One instance, or a list of them if the client asked for `predictions`."""
    first, declared = signature.parameters[0], content_type.lower()
    names = {parameter.name for parameter in signature.parameters}
    if not body:
        if first.name not in shared:
            raise BadInput(f"the body is empty; send {first.name!r} as a file, multipart form data or JSON")
        return {}
    if is_multipart(body, declared):
        return _read_multipart(body, content_type, signature)
    if fields := read_form(body, declared, names.__contains__):
        charset, images = charset_of(declared), [p.name for p in signature.parameters if p.takes == "image"]
        fields = [(name, image_in_a_form(data) if name in images else data) for name, data in fields]
        return once_each(
            [(n, decode_text(data, charset).encode()) for n, data in fields] if charset else fields
        )
    # A bytes argument may itself be a JSON file, so its body is parsed only if the content type says JSON.
    if b"json" in declared if first.takes == "bytes" else is_json(body, declared, first.takes == "text"):
        value = parse_body(body, functools.partial(_is_an_array, signature))
        is_envelope = isinstance(value, dict) and "instances" in value and "instances" not in names
        if not is_envelope or (first.takes == "object" and not value.keys() <= {"instances", "parameters"}):
            return convert(value, "value", signature)  # type: ignore[no-any-return]
        take_parameters(value, "instances", shared)
        check_instances(value["instances"])
        return convert_each(value["instances"], "value", signature)
    if first.takes != "bytes":
        check_it_is_no_form(body, declared, first.name)
    if first.takes == "text" and (charset := charset_of(declared)):
        return {first.name: decode_text(body, charset)}
    return convert(body, "blob", signature)  # type: ignore[no-any-return]


def _read_multipart(body: bytes, content_type: bytes, signature: Signature) -> Arguments | list[Arguments]:
    """Reads a form. Files whose field names no parameter are taken as the first argument."""
    first, *others = (parameter.name for parameter in signature.parameters)
    parts = parse_multipart(body, content_type)
    inputs = [part for part in parts if part.name == first]
    inputs = inputs or [
        part for part in parts if part.name not in others and (part.is_file or len(parts) == 1)
    ]
    named = once_each([(part.name, part.data) for part in parts if not any(part is each for each in inputs)])
    instances = [named | {first: part.data} for part in inputs] or [named]
    return instances if len(instances) > 1 else instances[0]


def _is_an_array(signature: Signature, keys: tuple[str, ...]) -> bool:
    first = signature.parameters[0]
    if first.takes == "object":  # The body may be that argument, with keys of its own.
        return False
    name = first.name if not keys else keys[-1] if keys[:-1] in ((), ("instances",)) else None
    return any(each.name == name and each.takes == "array" for each in signature.parameters)


def _encode(wants_json: bool, wants_events: bool, call: Call, answers: list[Any]) -> Result:
    answer = answers[0]
    if isinstance(answer, Chunk):
        kind, body = _event(answer) if wants_events else _chunk(answer)
        return Result(200, [(b"content-type", kind), *_UNBUFFERED], body)
    if type(answer) is str and not wants_json:
        return Result(200, [(b"content-type", _TEXT)], answer.encode())
    if file := as_file(answer):
        return Result(200, [(b"content-type", file.media_type)], file.data)
    return Result(200, [JSON_TYPE], write_json(answer, to_json))


def _chunk(chunk: Chunk) -> tuple[bytes, bytes]:
    if chunk is END_OF_STREAM or isinstance(chunk.value, str):
        return _TEXT, (chunk.value or "").encode()
    if isinstance(chunk.value, bytes | bytearray):
        return b"application/octet-stream", bytes(chunk.value)
    return b"application/x-ndjson", to_json(chunk.value) + b"\n"


def _event(chunk: Chunk) -> tuple[bytes, bytes]:
    if chunk is END_OF_STREAM:
        return EVENT_STREAM, b""
    data = chunk.value.encode() if isinstance(chunk.value, str) else to_json(chunk.value)
    return EVENT_STREAM, b"".join(b"data: %s\n" % line for line in _LINE_END.split(data)) + b"\n"


def _encode_predictions(call: Call, answers: list[Any]) -> Result:
    values = [{"b64": file.data} if (file := as_file(answer)) else answer for answer in answers]
    return Result(200, [JSON_TYPE], write_json({"predictions": values}, to_json))
