"""Read --input-shapes, in each form that people and platforms write it."""

import ast
from pathlib import Path
from typing import Any

from haizen.core.errors import BadInput, SetupError
from haizen.core.tensors import Shapes
from haizen.serialization.text import decode_text, parse_json

_EXPECTED = (
    'expected {"input": [1, 3, 224, 224]}, a list of those, or [{"name": "input", "shape": [1, 3, 224, 224]}]'
)


def read_input_shapes(given: str | None, origin: str = "") -> list[Shapes]:
    """`given` is a file's path, or the JSON itself."""
    if given is None:
        return []
    inline = given.lstrip().startswith(("{", "["))
    where = origin or ("--input-shapes" if inline else f"--input-shapes {given}")
    try:
        value = _parse(given.encode() if inline else Path(given).expanduser().read_bytes())
    except OSError as error:
        raise SetupError(f"{where}: {error.strerror}") from error
    except BadInput as error:
        raise SetupError(f"{where}: {error}") from error
    if isinstance(value, list) and value and all(isinstance(each, list) for each in value):
        value = {f"input{position}": shape for position, shape in enumerate(value)}  # Neo's form for PyTorch.
    entries = value if isinstance(value, list) else [value]
    if not entries or not all(isinstance(entry, dict) and entry for entry in entries):
        raise SetupError(f"{where}: {_EXPECTED}")
    if all(isinstance(entry.get("name"), str) and "shape" in entry for entry in entries):
        named = {entry["name"]: entry["shape"] for entry in entries}
        # One input listed several times is several buckets; several inputs are one.
        entries = [named] if len(named) == len(entries) else [{e["name"]: e["shape"]} for e in entries]
    for entry in entries:
        for name, shape in entry.items():
            if not isinstance(shape, list | tuple) or not all(
                type(size) is int and size > 0 for size in shape
            ):
                raise SetupError(f"{where}: {name!r} is {shape!r}, not a list of whole numbers from 1")
        if {name: len(shape) for name, shape in entry.items()} != {n: len(s) for n, s in entries[0].items()}:
            raise SetupError(f"{where}: every entry must name the same inputs, each with the same rank")
    return [{name: tuple(shape) for name, shape in entry.items()} for entry in entries]


def _parse(data: bytes) -> Any:
    try:
        return parse_json(data)
    except BadInput as error:
        try:
            return ast.literal_eval(decode_text(data).strip())  # Such files often have single quotes.
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            raise error from None
