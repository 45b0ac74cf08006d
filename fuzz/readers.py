"""What a module in targets/ lists as its READERS."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from haizen.core.errors import HaizenError


class Reader(NamedTuple):
    name: str
    read: Callable[[bytes], object]
    seeds: list[bytes]
    refusal: Any = HaizenError  # What it may raise. Anything else is a finding.


def from_a_file(name: str, read: Callable[[Path], object], *seeds: Any) -> Reader:
    """`name` is the file's. A seed is bytes, text, or a value to be written as JSON."""

    def write_and_read(data: bytes) -> object:
        (path := Path.cwd() / name).write_bytes(data)
        return read(path)

    return Reader(name, write_and_read, list(map(as_bytes, seeds)))


def as_bytes(seed: Any) -> bytes:
    return seed if isinstance(seed, bytes) else (seed if isinstance(seed, str) else json.dumps(seed)).encode()
