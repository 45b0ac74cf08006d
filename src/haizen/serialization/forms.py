"""URL-encoded forms. `curl -d` labels every body as one, so the contents decide whether it is."""

import re
from collections.abc import Callable
from typing import TypeVar
from urllib.parse import parse_qsl

from haizen.core.errors import BadInput
from haizen.core.settings import MAX_ROWS
from haizen.serialization.bounds import check_count
from haizen.serialization.text import preview

T = TypeVar("T")
Fields = list[tuple[str, bytes]]

FORM = b"application/x-www-form-urlencoded"

_NAME = rb"[\w%~*+\x80-\xff][\w%.~*+\[\]\x80-\xff-]{0,200}="
_OPENS_WITH_A_FIELD = re.compile(_NAME)
_FIELDS = re.compile(rb"(?:%s[^&]*+(?:&|\Z))++" % _NAME)
# This matches a form as libraries and browsers escape it. A final "=" is excluded, since it could be base64's
# padding.
_ESCAPED_FIELDS = re.compile(rb"(?:%s[\w%%.~*+!'()-]*+(?:&|\Z))++(?<!=)" % _NAME)
_OTHERWISE = "send it as text/plain if it is no form"


def form_fields(encoded: bytes) -> Fields:
    """Parses a query or a URL-encoded body. A value may be any bytes."""
    check_count(encoded.count(b"&") + 1, MAX_ROWS, "fields")
    pairs = parse_qsl(encoded.decode("latin-1"), keep_blank_values=True, encoding="latin-1")
    return [(key.encode("latin-1").decode(errors="replace"), value.encode("latin-1")) for key, value in pairs]


def read_form(body: bytes, content_type: bytes, is_an_input: Callable[[str], object]) -> Fields | None:
    """The fields of a form that names an input, and None for any other body."""
    if not content_type.startswith(FORM) or not _OPENS_WITH_A_FIELD.match(body):
        return None
    fields = form_fields(body)
    if _FIELDS.fullmatch(body):
        return fields if any(is_an_input(name) for name, _ in fields) else None
    if is_an_input(fields[0][0]):
        raise BadInput(
            f"the body opens like a form with the field {preview(fields[0][0])}, but has an & that begins no "
            f"field; escape it, as curl's --data-urlencode does, or {_OTHERWISE}"
        )
    return None


def check_it_is_no_form(body: bytes, content_type: bytes, wanted: str) -> None:
    """Refuses a form that names no input, which would otherwise reach the model still percent-encoded."""
    if content_type.startswith(FORM) and _ESCAPED_FIELDS.fullmatch(body):
        name = form_fields(body[: body.index(b"=") + 1])[0][0]
        raise BadInput(f"the form has the field {preview(name)}; name the input {wanted!r}, or {_OTHERWISE}")


def once_each(pairs: list[tuple[str, T]]) -> dict[str, T]:
    named: dict[str, T] = {}
    for name, value in pairs:
        if name in named:
            raise BadInput(f"{preview(name)} is given twice")
        named[name] = value
    return named
