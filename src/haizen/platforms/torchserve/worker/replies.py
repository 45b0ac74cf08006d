"""From what a handler returned for one request to its reply."""

import io
import json
import re
import sys
from typing import Any

import msgspec

from haizen.core.errors import one_line
from haizen.core.messages import Headers, Reply
from haizen.platforms.torchserve.worker.context import RequestProcessor
from haizen.platforms.torchserve.worker.failures import HandlerFailed

_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")
_THE_SERVERS_OWN = ("content-length", "transfer-encoding", "connection")
_BYTES = b"application/octet-stream"


def make_reply(value: Any, processor: RequestProcessor, max_bytes: int | None) -> Reply:
    status = processor.get_response_status_code()
    if status not in range(200, 600):
        raise _invalid(f"the handler set the status {status!r}")
    body, media_type = (b"", _BYTES) if status in (204, 304) else _encoded(value)
    if max_bytes is not None and len(body) > max_bytes:
        cause = f"The response has {len(body)} bytes, which is over max_response_size ({max_bytes})."
        raise HandlerFailed(cause, 500, cause)
    return Reply(int(status), _headers(processor), body, media_type)


def _encoded(value: Any) -> tuple[bytes, bytes]:
    if isinstance(value, bytes | bytearray):
        return bytes(value), _BYTES
    if "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor):
        stream = io.BytesIO()
        # A row of a batch is a view, and would be saved with every other request's answer.
        sys.modules["torch"].save(value.detach().clone(), stream)
        return stream.getvalue(), _BYTES
    try:
        if isinstance(value, str):
            return value.encode(), b"text/plain; charset=utf-8"
        return _indented(value), b"application/json"
    except (TypeError, ValueError, RecursionError) as error:
        cause = f"the handler's answer cannot be sent: {one_line(error)}"
        raise HandlerFailed(cause, 503, "Unsupported model output data type.") from None


def _indented(value: Any) -> bytes:
    """Does what `json.dumps(value, indent=2)` does, but several times faster."""
    try:
        return msgspec.json.format(json.dumps(value).encode(), indent=2)
    except msgspec.DecodeError:  # msgspec cannot read a NaN.
        return json.dumps(value, indent=2).encode()


def _headers(processor: RequestProcessor) -> Headers:
    headers = {}
    for key, value in processor.get_response_headers().items():
        name, text = str(key).lower(), str(value).strip()
        if not _NAME.fullmatch(name) or _CONTROL.search(text):
            raise _invalid(f"the handler set the header {key!r} to {value!r}")
        if name not in _THE_SERVERS_OWN:
            headers[name.encode()] = text.encode(errors="replace")
    return list(headers.items())


def _invalid(what: str) -> HandlerFailed:
    return HandlerFailed(f"{what}, which HTTP does not allow", 503, "Invalid model predict output")
