"""What the bodies of /predict have in common, whatever the model takes."""

import contextlib
import json
import re
from typing import Any

import pybase64

from haizen.core.errors import BadInput
from haizen.serialization.text import ascii_start, preview

_CHARSET = re.compile(rb'charset\s*=\s*"?([\w.-]{1,40})')
_OPENS_LIKE_JSON = re.compile(rb'\s*(\{\s*"[^"]{1,40}"\s*:|\[\s*["{])')


def is_multipart(body: bytes, content_type: bytes) -> bool:
    return content_type.startswith(b"multipart/") and body[:16].lstrip().startswith(b"--")


def is_json(body: bytes, content_type: bytes, may_be_any_text: bool) -> bool:
    if not may_be_any_text:
        return ascii_start(body)[:1] in (b"{", b"[", b'"')
    # "[sic]" is valid text too, so without a JSON content type the body must open as only JSON does.
    if content_type.startswith(b"text/plain"):
        return False
    return b"json" in content_type or bool(_OPENS_LIKE_JSON.match(ascii_start(body)))


def charset_of(content_type: bytes) -> str:
    found = _CHARSET.search(content_type)
    return found[1].decode() if found else ""


def set_parameter(parameters: dict[str, Any], name: str, value: Any) -> None:
    """Sets a parameter. The query, a form and the JSON may each give it, so long as they agree."""
    if name in parameters and _as_text(parameters[name]) != _as_text(value):
        raise BadInput(f"{preview(name)} is given twice, as {preview(parameters[name])} and {preview(value)}")
    parameters[name] = value


def _as_text(value: Any) -> str:
    value = value.decode(errors="replace") if isinstance(value, bytes) else value
    return value if isinstance(value, str) else json.dumps(value)


def take_parameters(envelope: dict[str, Any], key: str, parameters: dict[str, Any]) -> None:
    if unknown := envelope.keys() - {key, "parameters"}:
        raise BadInput(f'only "parameters" may stand beside "{key}"; got {preview(min(unknown))}')
    given = envelope.get("parameters")
    if isinstance(given, dict):
        if "signature" in given:
            raise BadInput("the signature decides how the body is read, so give it as ?signature=NAME")
        for name, value in given.items():
            set_parameter(parameters, name, value)
    elif given is not None:
        raise BadInput(f'"parameters" must be an object; got {preview(given)}')


def check_instances(values: Any) -> None:
    if not isinstance(values, list) or not values:
        raise BadInput(f"the instances must be a list of at least one; got {preview(values)}")


def as_value(body: bytes, media_type: bytes) -> Any:
    """Converts a reply's body to a value that can be embedded in JSON."""
    with contextlib.suppress(ValueError):
        if b"json" in media_type:
            return json.loads(body)
        if media_type.startswith(b"text/"):
            return body.decode()
    return {"b64": pybase64.b64encode_as_string(body)}
