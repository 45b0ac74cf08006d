"""The status line and the headers of a reply, as bytes."""

import functools
import itertools
import re
import time
from http import HTTPStatus
from wsgiref.handlers import format_date_time

from haizen.core.messages import Headers

_PHRASES = {status.value: status.phrase.encode() for status in HTTPStatus}
_NAME = re.compile(rb"[!#$%&'*+\-.^_`|~0-9A-Za-z]+")
_CONTROL_CHARACTER = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")
_OUR_OWN = (b"content-length", b"transfer-encoding", b"connection", b"date")


def reply_head(
    status: int, headers: Headers, size: int | None, closes: bool, may_chunk: bool = True
) -> bytes:
    """Returns a reply's status line and headers, or raises ValueError if HTTP cannot carry them.

    With no `size`, the body follows in chunks if it `may_chunk`, and otherwise until the connection closes.
    """
    return b"%s%s%s%s%s\r\n" % (
        _status_line(status),
        _date_line(int(time.time())),
        b"".join(itertools.starmap(_header_line, headers)),
        b"transfer-encoding: chunked\r\n" * may_chunk if size is None else b"content-length: %d\r\n" % size,
        b"connection: close\r\n" if closes else b"",
    )


@functools.cache
def _status_line(status: int) -> bytes:
    if not 100 <= status <= 599:
        raise ValueError(f"{status} is no HTTP status")
    return b"HTTP/1.1 %d %s\r\n" % (status, _PHRASES.get(status, b""))


@functools.lru_cache(1)
def _date_line(seconds: int) -> bytes:
    return b"date: %s\r\n" % format_date_time(seconds).encode()


@functools.lru_cache(256)
def _header_line(name: bytes, value: bytes) -> bytes:
    if not _NAME.fullmatch(name) or _CONTROL_CHARACTER.search(value):
        raise ValueError(f"the header {name[:100]!r} holds a character that HTTP does not allow")
    return b"" if name.lower() in _OUR_OWN else b"%s: %s\r\n" % (name.lower(), value)
