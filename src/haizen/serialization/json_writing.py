"""Writes JSON replies that hold arrays. A large one is written in pieces, to bound its memory."""

import io
import json
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np

from haizen.core.tensors import Array, Tensors
from haizen.serialization.progress import report_progress

VALUES_AT_ONCE = 1 << 16

Listed = Callable[[str, Array], Any]  # It turns an output's name and array into nested lists.


class Predictions:
    """Presents outputs of equal length as rows. With several outputs, each row is an object by name."""

    def __init__(self, outputs: Tensors, listed: Listed) -> None:
        self._outputs, self._listed = outputs, listed
        self.size = sum([array.size for array in outputs.values()])

    def __len__(self) -> int:
        return len(next(iter(self._outputs.values())))

    def __getitem__(self, rows: int | slice) -> Any:
        """A slice gives nested lists. One row may itself be large, so its numbers stay arrays."""
        if isinstance(rows, slice):
            columns = [self._listed(name, array[rows]) for name, array in self._outputs.items()]
            if len(columns) == 1:
                return columns[0]
            return [dict(zip(self._outputs, row, strict=True)) for row in zip(*columns, strict=True)]
        row = {
            name: self._listed(name, array[rows, ...]) if array.dtype.hasobject else array[rows, ...]
            for name, array in self._outputs.items()
        }
        return row if len(row) > 1 else row.popitem()[1]


_MAY_HOLD_ARRAYS = frozenset((dict, np.ndarray, Predictions))
_encode = msgspec.json.Encoder(enc_hook=np.ndarray.tolist).encode


def with_bare_nans(value: Any) -> bytes:
    """Encodes NaN and Infinity without quotes, as some protocols do. msgspec would write them as null."""
    encoded = _encode(value)
    return json.dumps(value, default=np.ndarray.tolist).encode() if b"null" in encoded else encoded


def write_json(value: Any, encode: Callable[[Any], bytes], end: bytes = b"\n") -> bytes:
    """Serializes `value`. `encode` is given pieces of moderate size, which may hold arrays."""
    if _size_of(value) <= VALUES_AT_ONCE:
        return encode(value) + end
    stream = io.BytesIO()
    _write(value, encode, stream.write)
    stream.write(end)
    return stream.getvalue()


def _size_of(value: Any, depth: int = 4) -> int:
    """Counts the values in a reply's arrays. Those lie near the top, so the search stops at `depth`."""
    kind = type(value)
    if kind is np.ndarray or kind is Predictions:
        return int(value.size)
    size = 0
    if depth and (kind is dict or (kind is list and value and type(value[0]) in _MAY_HOLD_ARRAYS)):
        for each in value.values() if kind is dict else value:
            if type(each) in _MAY_HOLD_ARRAYS or type(each) is list:
                size += _size_of(each, depth - 1)
    return size


def _write(value: Any, encode: Callable[[Any], bytes], write: Callable[[bytes], Any]) -> None:
    if (size := _size_of(value)) <= VALUES_AT_ONCE:
        report_progress()
        write(encode(value[:] if type(value) is Predictions else value))
    elif type(value) is dict:
        for position, (key, item) in enumerate(value.items()):
            write((b"," if position else b"{") + encode({key: 0})[1:-2])
            _write(item, encode, write)
        write(b"}")
    else:
        step = 0 if type(value) is list else VALUES_AT_ONCE * len(value) // size
        for start in range(0, len(value), step or 1):
            write(b"," if start else b"[")
            if step:
                report_progress()
                write(encode(value[start : start + step])[1:-1])
            else:
                _write(value[start], encode, write)
        write(b"]")
