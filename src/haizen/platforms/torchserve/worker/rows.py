"""From a request to the row and headers that a handler gets."""

import json
import marshal
import re
import uuid
from dataclasses import dataclass
from typing import Any

from haizen.core.errors import BadInput
from haizen.core.messages import Request
from haizen.platforms.torchserve.messages import NAMED_INPUTS, REQUEST_ID
from haizen.serialization.bounds import check_json
from haizen.serialization.forms import form_fields
from haizen.serialization.json_bodies import check_keys
from haizen.serialization.multipart import parse_multipart
from haizen.serialization.text import preview

_OPENS_LIKE_A_FORM = re.compile(rb"(?!\[)[\w%.~+&\[\]\x80-\xf4-]{1,200}=")

_Field = tuple[str, bytes, str]  # Its name, its data and its content type.


class RequestHeaders(dict[str, Any]):
    """Headers that keep the client's case but are found in any, since proxies and HTTP/2 change it."""

    def __missing__(self, key: str) -> Any:
        for name, value in self.items():
            if name.lower() == str(key).lower():
                return value
        raise KeyError(key)

    def __contains__(self, key: object) -> bool:
        return str(key).lower() in map(str.lower, self)

    def get(self, key: str, default: Any = None) -> Any:
        try:
            return self[key]
        except KeyError:
            return default


@dataclass(slots=True)
class Input:
    request_id: str
    row: dict[str, Any]
    headers: RequestHeaders


def read_input(request: Request, decodes: bool) -> Input:
    headers, request_id, fields = RequestHeaders(), "", None
    for name, value in request.headers:
        if name == REQUEST_ID:
            request_id = value.decode()
        elif name == NAMED_INPUTS:
            fields = [(key, data, "") for key, data in marshal.loads(request.body).items()]
        else:
            headers[name.decode("latin-1")] = value.decode("latin-1")
    if fields is None:
        fields = _form_fields(request.query) + _body_fields(request.body, headers.get("content-type", ""))
    row = {}
    for key, data, content_type in fields:
        if key in row:
            raise BadInput(
                f"the field {preview(key)} is given twice, and a handler gets one value for each name"
            )
        row[key] = _decoded(data, content_type) if decodes else bytearray(data)
        headers[key] = {"content-type": content_type}
    return Input(request_id or str(uuid.uuid4()), row, headers)


def _body_fields(body: bytes, content_type: str) -> list[_Field]:
    media_type = _without_parameters(content_type)
    if media_type.lower() == "multipart/form-data":
        return [
            (part.name, part.data, _file_type(part.content_type) if part.is_file else "")
            for part in parse_multipart(body, content_type.encode("latin-1"))
        ]
    # Plain `curl -d` and `curl --data-binary` label any body as a form.
    if media_type.lower() == "application/x-www-form-urlencoded" and (
        not body or _OPENS_LIKE_A_FORM.match(body)
    ):
        return _form_fields(body)
    return [("body", body, media_type)]


def _file_type(declared: bytes) -> str:
    return _without_parameters(declared.decode("latin-1")) or "application/octet-stream"


def _without_parameters(content_type: str) -> str:
    return content_type.partition(";")[0].strip()


def _form_fields(encoded: bytes) -> list[_Field]:
    return [(key, value, "") for key, value in form_fields(encoded)] if encoded else []


def _decoded(data: bytes, content_type: str) -> Any:
    try:
        if content_type == "application/json":
            check_json(data)
            check_keys(data, value := json.loads(data))
            return value
        if content_type.startswith("text"):
            return data.decode()
    except (ValueError, RecursionError):
        pass
    return bytearray(data)
