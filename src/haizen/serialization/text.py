"""Bytes to text, JSON values and base64 payloads, as people and their tools write them."""

import binascii
import codecs
import contextlib
import json
import re
import string
from collections.abc import Iterator
from typing import Any

import msgspec
import pybase64

from haizen.core.errors import BadInput, one_line
from haizen.serialization.bounds import check_json

# Python's codecs include these, which are not charsets. Two take quadratic time, and the others can produce a
# lone surrogate.
_NOT_CHARSETS = ("punycode", "idna", "unicode-escape", "raw-unicode-escape", "utf-7")
_ESCAPES = re.compile(r"\\(?:\\|ud[89ab]..\\ud[c-f]..|(ud[89a-f]..))", re.IGNORECASE)
_DATA_URL = re.compile(rb"\s*data:[^,]{0,200};base64,")
_START_BYTES = 512
_TO_STANDARD_ALPHABET = bytes.maketrans(b"-_", b"+/")
_parse_strict_json = msgspec.json.Decoder().decode


def encoding_of(start: bytes, charset: str = "") -> str:
    """Returns the encoding that a byte-order mark names, or else `charset`, or else UTF-8."""
    found = json.detect_encoding(start)
    # `detect_encoding` also guesses from the positions of NUL bytes, which is reliable only for JSON.
    return found if found in ("utf-8-sig", "utf-16", "utf-32") else charset or "utf-8"


def decode_text(data: bytes, charset: str = "", errors: str = "strict") -> str:
    """A byte-order mark wins over `charset`; with neither, the text must be UTF-8."""
    encoding = encoding_of(data, charset)
    try:
        if charset and codecs.lookup(encoding).name in _NOT_CHARSETS:
            raise LookupError
        text = data.decode(encoding, errors)
    except LookupError:
        raise BadInput(f"the charset {charset!r} is unknown; use UTF-8") from None
    except UnicodeError as error:
        raise BadInput(f"expected text, but it is not valid {encoding}: {one_line(error)}") from None
    if "\0" in text:
        raise BadInput("expected text, but it holds NUL bytes: is it a binary file, or UTF-16 with no BOM?")
    return text


def searchable_text(data: bytes) -> str:
    """Decodes any bytes leniently, to find out what a file is. Never give the result to a model."""
    return data.decode(json.detect_encoding(data), "replace")


def parse_json(data: bytes) -> Any:
    check_json(data)
    try:
        return _parse_strict_json(data)
    except (ValueError, RecursionError):
        pass
    # The standard parser is slower, but also reads a byte-order mark, UTF-16, NaN and Infinity.
    with reading_json():
        return json.loads(json_text(data))


def json_text(data: bytes) -> str:
    return with_whole_characters(data.decode(json.detect_encoding(data)))


def with_whole_characters(text: str) -> str:
    """Replaces escaped lone surrogates, which UTF-8 cannot encode. JavaScript sends one when it cuts a text
    in the middle of an emoji.
    """
    return _ESCAPES.sub(lambda found: r"\ufffd" if found[1] else found[0], text)


@contextlib.contextmanager
def reading_json() -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise BadInput("the JSON is nested too deeply") from None
    except ValueError as error:
        raise BadInput(f"not valid JSON: {one_line(error)}") from None


def ascii_start(data: bytes) -> bytes:
    """Returns the start of a body as ASCII, with no byte-order mark or leading space, to recognise JSON."""
    if data.startswith((b'{"', b"[[")) and (plain := data[:_START_BYTES]).isascii():  # The usual request.
        return plain
    start = searchable_text(data[:_START_BYTES]).lstrip(string.whitespace)
    if len(start) < _START_BYTES // 8 and len(data) > _START_BYTES:  # It opens with many spaces.
        start = searchable_text(data).lstrip(string.whitespace)[:_START_BYTES]
    return start.encode("ascii", "replace")


def decode_base64(text: str | bytes) -> bytes:
    """Decodes base64 in either alphabet, with or without padding, line breaks or a data: prefix."""
    data = text.encode(errors="replace") if isinstance(text, str) else text
    if prefix := _DATA_URL.match(data):
        data = data[prefix.end() :]
    try:
        return pybase64.b64decode(data, validate=True)
    except binascii.Error:
        data = data.translate(_TO_STANDARD_ALPHABET, b" \t\r\n").rstrip(b"=")
    try:
        return pybase64.b64decode(data + b"=" * (-len(data) % 4), validate=True)
    except binascii.Error:
        raise BadInput(f"not valid base64: it starts with {preview(text)}") from None


def preview(value: object) -> str:
    """The start of a user's value, for an error message."""
    if isinstance(value, list):
        return f"a list of {len(value)}"
    if isinstance(value, dict):
        return f"an object with the keys {[str(key)[:40] for key in list(value)[:8]]}"
    if isinstance(value, bytes):
        return repr(value[:24])[1:]
    return repr(value[:24]) if isinstance(value, str) else json.dumps(value, default=str)[:40]
