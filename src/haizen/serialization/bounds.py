"""Bounds on what input may grow to in memory, each checked before that memory is taken.

docs/reference/limits.md lists the same values.
"""

import itertools
import math
import operator
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from haizen.core.errors import BadInput, TooLarge
from haizen.core.settings import MAX_ROWS, MB

# A value may be only two bytes of a body, but becomes a Python object of 60 bytes or more.
MAX_VALUES = 10_000_000
MAX_GRAPH_INSTANCES = 1_000_000
MAX_UNPACKED_BYTES = 1000 * MB
MAX_SETTINGS_BYTES = 10 * MB


def check_values(count: int, holder: str, nouns: str) -> None:
    if count > MAX_VALUES:
        raise TooLarge(f"{holder} has more than {MAX_VALUES:,} {nouns}, which is the limit")


def check_json(data: bytes | str) -> None:
    """Limits JSON's lists and objects. Brackets in strings count too, since nothing is parsed yet."""
    if len(data) > 2 * MAX_VALUES:
        brackets: Any = "[{" if isinstance(data, str) else b"[{"
        check_values(sum(map(data.count, brackets)), "the JSON", "lists and objects")


def check_csv(text: str, delimiter: str, width: int = 0) -> None:
    """Limits a CSV body's cells. A table of the expected `width` is limited only by its rows."""
    if len(text) > MAX_VALUES:
        lines = max(text.count("\n"), text.count("\r")) + 1
        cells = text.count(delimiter) + lines
        if not 1 < lines <= MAX_ROWS + 2 or cells > lines * (width + 1):
            check_values(cells, "the CSV body", "cells")


def check_count(count: int, limit: int, nouns: str = "instances") -> None:
    if count > limit:
        raise TooLarge(f"the request has {count:,} {nouns}; the limit is {limit:,}")


def check_as_lists(name: str, shape: Sequence[int]) -> None:
    """Limits the lists that an array would become. The body's size already limits its values."""
    check_values(sum(itertools.accumulate(shape[:-1], operator.mul)), f"input {name[:80]!r}", "lists")


def check_if_empty(holder: str, shape: Sequence[int]) -> None:
    """Limits an empty array's rows: shape [N, 0] takes no bytes to send, but N lists to answer."""
    if 0 in shape and math.prod(itertools.takewhile(bool, shape)) > MAX_ROWS:
        raise TooLarge(f"{holder} has shape {list(shape)}; the limit is {MAX_ROWS:,} rows that hold nothing")


def check_settings(data: bytes) -> bytes:
    if len(data) > MAX_SETTINGS_BYTES:
        raise BadInput(f"over the limit of {MAX_SETTINGS_BYTES // MB} MB for a file of settings")
    return data


def read_settings(path: Path) -> bytes:
    with path.open("rb") as file:
        return check_settings(file.read(MAX_SETTINGS_BYTES + 1))
