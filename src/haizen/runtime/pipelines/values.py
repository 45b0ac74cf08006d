"""From a step's input to its predictor's instance, and from its answer to the step's value."""

import json
import re
import secrets
from collections.abc import Mapping
from typing import Any

import numpy as np

from haizen.core.bare_graph import about_raw_input
from haizen.core.errors import BadInput, ModelError
from haizen.core.messages import JSON_TYPE, Reply, Request, header
from haizen.core.modality import modality_named
from haizen.core.predictor import Signature
from haizen.core.task_schema import VECTOR
from haizen.modalities.conversions import convert
from haizen.modalities.json_object.fields import as_json_value
from haizen.modalities.tensor_view import body_of
from haizen.modalities.values import Picture, as_array, to_json
from haizen.runtime.pipelines import pictures
from haizen.serialization.bodies import as_value

# These headers describe the original body or are the server's own, so they are not forwarded.
_OF_THE_BODY = re.compile(rb"content-|transfer-encoding|:", re.IGNORECASE)
_BYTES = b"content-type", b"application/octet-stream"


class Unfit(BadInput):
    """A value is not what its step takes. That is the client's fault only if the client sent it."""

    code = "unfit"


def kind_of(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"an array ({value.dtype} {list(value.shape)})"
    return "None" if value is None else f"a value of type {type(value).__name__}"


def instance_of(given: Any, signature: Signature) -> Any:
    takes = signature.takes
    if takes == "arguments":
        return given
    if takes == "request":
        return _request(given, signature)
    if takes == "image":
        if not pictures.is_a_picture(given):
            raise Unfit(f"it takes an image; got {kind_of(given)}")
        return pictures.for_a_model(given)
    if signature.schema.instance and isinstance(given, Mapping):
        return convert(as_json_value(given), "value", signature)
    if takes == "text":
        if not isinstance(given, str):
            raise Unfit(f"it takes text; got {kind_of(given)}")
        return convert({"text": given}, "value", signature)  # A bare string might be read as JSON.
    if modality_named(takes).is_one_value:
        return convert(given, "blob" if isinstance(given, bytes) else "value", signature)
    arrays = (
        {name: _array(each) for name, each in given.items()} if isinstance(given, Mapping) else _array(given)
    )
    try:
        return convert(arrays, "value", signature)
    except BadInput as error:
        raise about_raw_input(Unfit(str(error)), error.is_about_raw_input or _has_a_file(given)) from None


def _array(value: Any) -> Any:
    if isinstance(value, Picture) or pictures.is_opened(value):
        return pictures.pixels_of(value)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, list | tuple):
        return [each.tolist() if hasattr(each, "tolist") else each for each in value]
    return value if (array := as_array(value)) is None else array


def _request(given: Any, signature: Signature) -> Request:
    """Returns the request that a client would send to a handler for this value."""
    if isinstance(given, Request):
        return given
    if signature.reads_instances:
        instance = {"b64": pictures.file_of(given)} if _is_a_file(given) else given
        return Request(to_json({"instances": [instance]}), [JSON_TYPE])
    if _is_a_file(given):
        return Request(pictures.file_of(given), [_BYTES])
    if isinstance(given, str):
        return Request(given.encode(), [(b"content-type", b"text/plain")])
    if isinstance(given, Mapping) and _has_a_file(given):
        return _form(given)
    return Request(to_json(given), [JSON_TYPE])


def _is_a_file(value: Any) -> bool:
    return isinstance(value, bytes | bytearray) or pictures.is_opened(value)


def _has_a_file(given: Any) -> bool:
    return any(map(_is_a_file, given.values() if isinstance(given, Mapping) else [given]))


def _form(fields: Mapping[str, Any]) -> Request:
    """Builds a multipart request. A field that is itself a Request contributes only its headers."""
    boundary, parts, headers = secrets.token_hex(16).encode(), [], []
    for name, value in fields.items():
        if isinstance(value, Request):
            headers = [(key, text) for key, text in value.headers if not _OF_THE_BODY.match(key)]
            continue
        data = value.encode() if isinstance(value, str) else to_json(value) if not _is_a_file(value) else None
        head = b"--%s\r\ncontent-disposition: form-data; name=%s\r\n\r\n"
        parts += [head % (boundary, json.dumps(name, ensure_ascii=False).encode())]
        parts += [pictures.file_of(value) if data is None else data, b"\r\n"]
    kind = b"content-type", b"multipart/form-data; boundary=" + boundary
    return Request(b"".join([*parts, b"--%s--\r\n" % boundary]), [*headers, kind])


def value_of(answer: Any, signature: Signature, keeps_bytes: bool) -> Any:
    if signature.schema.answer == VECTOR:
        return np.asarray(answer, np.float32)
    if not isinstance(answer, Reply):
        return answer
    body, media_type = body_of(answer), header(answer.headers, b"content-type") or answer.media_type
    if keeps_bytes or not (b"json" in media_type or media_type.startswith(b"text/")):
        return body
    value = as_value(body, media_type)
    if not signature.reads_instances:
        return value
    if (
        not isinstance(value, dict)
        or not isinstance(found := value.get("predictions"), list)
        or len(found) != 1
    ):
        raise ModelError('its reply is not {"predictions": [...]} with one prediction')
    return found[0]


def guarded(value: Any) -> Any:
    """Protects a value that several steps read, so that none can change it for the others.

    Containers are copied, but arrays and images become read-only views of the same data.
    """
    kind = type(value)
    if kind is list:
        return [guarded(each) for each in value]
    if kind is dict:
        return {key: guarded(each) for key, each in value.items()}
    if kind is tuple:
        return tuple(map(guarded, value))
    if kind is np.ndarray:
        view = value.view()
        view.flags.writeable = False
        return view
    return (
        pictures.copy_on_write(value)
        if kind not in (str, int, float) and pictures.is_opened(value)
        else value
    )
