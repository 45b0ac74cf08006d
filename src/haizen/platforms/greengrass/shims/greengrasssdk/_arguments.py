from collections.abc import Mapping
from typing import Any


def required(given: Mapping[str, Any], name: str) -> str:
    if not isinstance(given.get(name), str):
        raise ValueError(f"the keyword argument {name!r} is required, as a string")
    return str(given[name])


def as_bytes(payload: Any) -> bytes:
    payload = payload.read() if hasattr(payload, "read") else payload
    if not isinstance(payload, str | bytes | bytearray | memoryview):
        raise TypeError(f"a payload is a string or bytes; got a {type(payload).__name__}")
    return payload.encode() if isinstance(payload, str) else bytes(payload)
