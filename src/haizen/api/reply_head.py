"""The status line and the headers of a reply, as bytes."""

import functools
import itertools
import re
from http import HTTPStatus

from haizen.core.messages import Headers

_PHRASES = {status.value: status.phrase.encode() for status in HTTPStatus}
_NAME = re.compile(rb"[!#$%&'*+\-.^_`|~0-9A-Za-z]+")
_CONTROL_CHARACTER = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")
_FRAMING = (b"content-length", b"transfer-encoding", b"connection")


def reply_head(status: int, headers: Headers, size: int | None, closes: bool) -> bytes:
    """With no `size`, the body follows in chunks. Raises ValueError for what HTTP cannot carry."""
    return b"%s%s%s%s\r\n" % (
        _status_line(status),
        b"".join(itertools.starmap(_header_line, headers)),
        b"transfer-encoding: chunked\r\n" if size is None else b"content-length: %d\r\n" % size,
        b"connection: close\r\n" if closes else b"",
    )


@functools.cache
def _status_line(status: int) -> bytes:
    if not 100 <= status <= 599:
        raise ValueError(f"{status} is no HTTP status")
    return b"HTTP/1.1 %d %s\r\n" % (status, _PHRASES.get(status, b""))


@functools.lru_cache(256)
def _header_line(name: bytes, value: bytes) -> bytes:
    if not _NAME.fullmatch(name) or _CONTROL_CHARACTER.search(value):
        raise ValueError(f"the header {name[:100]!r} holds a character that HTTP does not allow")
    return b"" if name.lower() in _FRAMING else b"%s: %s\r\n" % (name.lower(), value)
