"""Keys that users' code prints or echoes, which must reach no log or capture."""

import re

HIDDEN = "[key]"
# haizen's own keys and access IDs, and any token where it stands beside its header's name.
_KEY = r"hz_[0-9a-f]{64}|HZ[0-9A-F]{32}|((?i:authorization\W{1,8}b?\W{0,2}(?:bearer|basic)) )[\w.~+/=-]+"
_IN_TEXT, _IN_BYTES = re.compile(_KEY), re.compile(_KEY.encode())


def text_without_keys(text: str) -> str:
    return _IN_TEXT.sub(rf"\1{HIDDEN}", text)


def bytes_without_keys(data: bytes) -> bytes:
    # The pattern alone would hold the interpreter's lock for 2 ms on each photo.
    may_have_one = any(sign in data for sign in (b"hz_", b"HZ", b"uthorization"))
    return _IN_BYTES.sub(rf"\1{HIDDEN}".encode(), data) if may_have_one else data
