"""MXNet's .params file: a list of named arrays, in any of the four layouts that MXNet has written."""

import math
import struct
from typing import Any

import numpy as np

from haizen.core.tensors import Array, Tensors

_LIST_MAGIC = 0x112
_V1, _V2, _V3 = 0xF993FAC8, 0xF993FAC9, 0xF993FACA
_DTYPES = {0: "<f4", 1: "<f8", 2: "<f2", 3: "u1", 4: "<i4", 5: "i1", 6: "<i8"}
_MAX_RANK = 8


class _Reader:
    def __init__(self, data: bytes) -> None:
        self._rest = memoryview(data)

    def take(self, count: int) -> memoryview:
        if not 0 <= count <= len(self._rest):
            raise ValueError("it is cut short")
        taken, self._rest = self._rest[:count], self._rest[count:]
        return taken

    def numbers(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{layout}", self.take(struct.calcsize(f"<{layout}")))

    def array(self) -> Array:
        (mark,) = self.numbers("I")
        if mark in (_V2, _V3) and self.numbers("i") != (0,):
            raise ValueError("it holds a sparse array")
        # The oldest layout has no mark: it starts with the rank, and its sizes have 32 bits.
        rank, size = (self.numbers("I")[0], "q") if mark in (_V1, _V2, _V3) else (mark, "I")
        if rank > _MAX_RANK:
            raise ValueError("an array's header is unknown")
        if rank == 0 and mark != _V3:
            return np.zeros(0, np.float32)
        shape = self.numbers(f"{rank}{size}")
        _device, _number, kind = self.numbers("3i")
        if kind not in _DTYPES:
            raise ValueError(f"it holds an array of the unknown type {kind}")
        dtype = np.dtype(_DTYPES[kind])
        return np.frombuffer(self.take(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)


def read_params(data: bytes) -> Tensors:
    """Returns the arrays by name. Raises ValueError if the file is corrupt or unsupported."""
    reader = _Reader(data)
    magic, _, count = reader.numbers("3Q")
    if magic != _LIST_MAGIC:
        raise ValueError("it does not start as MXNet's do")
    arrays = [reader.array() for _ in range(count)]
    if reader.numbers("Q") != (count,):
        raise ValueError("its arrays have no names")
    names = [bytes(reader.take(reader.numbers("Q")[0])).decode() for _ in arrays]
    return {
        name.removeprefix("arg:").removeprefix("aux:"): array
        for name, array in zip(names, arrays, strict=True)
    }
