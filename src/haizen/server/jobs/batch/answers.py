"""From a record to a request, and from its result to a prediction or an error."""

import json
import re
from pathlib import PurePosixPath
from typing import Any

import msgspec
import pybase64

from haizen.core.errors import HaizenError, ModelError
from haizen.core.messages import JSON_TYPE, Request, Result, header
from haizen.core.predictor import Signature
from haizen.core.queries import as_query
from haizen.modalities.json_object.fields import split_parameters, with_fields
from haizen.serialization.bodies import as_value
from haizen.serialization.text import decode_base64, decode_text, parse_json

_TYPES = {".json": b"application/json", ".txt": b"text/plain"}
_PICTURES = {b"\xff\xd8\xff": ".jpg", b"\x89PNG": ".png", b"RIFF": ".webp", b"GIF8": ".gif"}
PICTURE_SUFFIXES = tuple(_PICTURES.values())
_LINE_END = re.compile(rb"[\r\n]")


def content_type_of(name: str) -> bytes:
    return _TYPES.get(PurePosixPath(name).suffix.lower(), b"application/octet-stream")


class Asker:
    def __init__(self, signature: Signature, parameters: dict[str, Any]) -> None:
        self.wraps_files = signature.reads_instances
        self._signature = signature
        self._shared_fields, parameters = split_parameters(parameters, signature)
        self._envelope = {"parameters": parameters} if parameters else {}
        self._query = as_query(parameters)

    def for_value(self, value: Any) -> Request:
        value = with_fields(value, self._shared_fields, self._signature)
        return Request(json.dumps({"instances": [value], **self._envelope}).encode(), [JSON_TYPE])

    def for_file(self, data: bytes, name: str) -> Request:
        if self.wraps_files:
            return self.for_value({"b64": pybase64.b64encode_as_string(data)})
        if self._shared_fields:
            value = parse_json(data) if content_type_of(name) == _TYPES[".json"] else decode_text(data)
            body = json.dumps(with_fields(value, self._shared_fields, self._signature)).encode()
            return Request(body, [JSON_TYPE], self._query.encode())
        return Request(data, [(b"content-type", content_type_of(name))], self._query.encode())


class _Predictions(msgspec.Struct):
    predictions: list[msgspec.Raw]


def prediction_in(result: Result, is_wrapped: bool) -> Any:
    """Returns a result's prediction, or raises its error. JSON is kept as written, but for line breaks."""
    if result.has_failed or result.status >= 300:
        raise _refusal(result)
    kind, body = header(result.headers, b"content-type"), result.body.strip()
    if kind.startswith(b"application/x-ndjson"):
        body = b"[%s]" % b",".join(body.splitlines())
    elif not is_wrapped and b"json" not in kind:
        return as_value(result.body, kind)
    try:
        try:
            found = _raw(body, is_wrapped)
        except msgspec.DecodeError:  # Python writes NaN, which is not JSON.
            found = _raw(json.dumps(json.loads(body, parse_constant=str)).encode(), is_wrapped)
    except (ValueError, RecursionError):
        form = (
            '{"predictions": [...]}, with one for each instance' if is_wrapped else "JSON, as its type says"
        )
        raise ModelError(f"the model's reply is not {form}: {body[:100]!r}") from None
    return msgspec.Raw(_LINE_END.sub(b"", found))


def _raw(body: bytes, is_wrapped: bool) -> bytes:
    if not is_wrapped:
        return bytes(msgspec.json.decode(body, type=msgspec.Raw))
    (only,) = msgspec.json.decode(body, type=_Predictions).predictions
    return bytes(only)


def _refusal(result: Result) -> HaizenError:
    said = as_value(result.body, b"json")
    said = said.get("error", said.get("detail")) if isinstance(said, dict) else None
    given = said if isinstance(said, dict) else {"message": said}
    text = " ".join(result.body[:500].decode(errors="replace").split())
    error = ModelError(str(given.get("message") or text or f"status {result.status}"))
    error.status = result.status
    error.code = str(given.get("code") or ("bad_input" if result.status < 500 else error.code))
    return error


def picture_in(result: Result, is_wrapped: bool) -> tuple[bytes, str] | None:
    """Returns the result's picture and its suffix, if the result is a picture as bytes or in base64."""
    data = result.body
    if result.status < 300 and not data.startswith(tuple(_PICTURES)):
        found = prediction_in(result, is_wrapped)
        found = msgspec.json.decode(found) if isinstance(found, msgspec.Raw) else found
        found = found["b64"] if isinstance(found, dict) and found.keys() == {"b64"} else found
        if not isinstance(found, str) or not found.startswith(("/9j/", "iVBOR", "UklGR", "R0lGOD")):
            return None
        data = decode_base64(found)
    suffix = next((suffix for magic, suffix in _PICTURES.items() if data.startswith(magic)), None)
    return (data, suffix) if suffix and (suffix != ".webp" or data[8:12] == b"WEBP") else None
