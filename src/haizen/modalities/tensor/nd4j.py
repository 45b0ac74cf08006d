"""An array as `Nd4j.write` stores it: two big-endian buffers, the shape and then the values."""

import math
import struct

import numpy as np

from haizen.core.errors import BadInput
from haizen.core.settings import MAX_RANK
from haizen.core.tensors import Array
from haizen.serialization.bounds import check_if_empty

_NEWEST_MODE = "MIXED_DATA_TYPES"
_COUNT_TYPES = {"DIRECT": ">i4", "HEAP": ">i4", "JAVACPP": ">i4", "LONG_SHAPE": ">i8", _NEWEST_MODE: ">i8"}
# Each type's name in NumPy, and the bit that marks it in the shape buffer.
_TYPES = {
    "BYTE": ("int8", 1 << 15), "SHORT": ("int16", 1 << 16), "INT": ("int32", 1 << 17),
    "LONG": ("int64", 1 << 18), "UBYTE": ("uint8", 1 << 15 | 1 << 23), "HALF": ("float16", 1 << 12),
    "FLOAT": ("float32", 1 << 13), "DOUBLE": ("float64", 1 << 14), "BOOL": ("bool", 1 << 19),
}  # fmt: skip
TYPE_NAMES = {dtype: name for name, (dtype, _) in _TYPES.items()}


class Nd4jReader:
    """Reads what Java's DataOutputStream wrote, in turn. Raises BadInput."""

    def __init__(self, data: bytes) -> None:
        self._rest = memoryview(data)

    def numbers(self, dtype: str | np.dtype[np.generic], count: int = 1) -> Array:
        size = count * np.dtype(dtype).itemsize
        if not 0 <= size <= len(self._rest):
            raise BadInput(f"the ND4J array is cut short: {size} bytes are due, and {len(self._rest)} remain")
        taken, self._rest = self._rest[:size], self._rest[size:]
        return np.frombuffer(taken, dtype)

    def text(self) -> str:
        return self.numbers("u1", int(self.numbers(">u2")[0])).tobytes().decode(errors="replace")

    def array(self) -> Array:
        shape, strides = _layout(self._buffer())
        values = self._buffer()
        if math.prod(shape) != len(values):
            raise BadInput(f"the ND4J array has the shape {shape}, but holds {len(values)} values")
        return _arranged(values.astype(values.dtype.newbyteorder("=")), shape, strides)

    def expect_the_end(self) -> None:
        if self._rest:
            raise BadInput(f"{len(self._rest)} more bytes follow the ND4J array")

    def _buffer(self) -> Array:
        if not any(self._rest[: len(mode) + 2] == _text(mode) for mode in _COUNT_TYPES):
            raise BadInput(
                f"expected an ND4J array, as Nd4j.write stores one, but found {bytes(self._rest[:24])!r}"
            )
        count = int(self.numbers(_COUNT_TYPES[self.text()])[0])
        if (name := self.text()) not in _TYPES:
            raise BadInput(f"the ND4J array's type is {name[:40]!r}; expected one of {', '.join(_TYPES)}")
        values = self.numbers(np.dtype(_TYPES[name][0]).newbyteorder(">"), count)
        return values.view("u1").astype(bool) if name == "BOOL" else values


def _layout(buffer: Array) -> tuple[list[int], list[int]]:
    """Returns the shape and strides.

    The buffer holds the rank, the sizes, the strides, and three unused values.
    """
    rank = int(buffer[0]) if buffer.dtype.kind == "i" and len(buffer) else -1
    if not 0 <= rank <= MAX_RANK or not 2 * rank + 4 <= len(buffer) <= 2 * MAX_RANK + 6:
        raise BadInput("the ND4J array's shape is corrupt")
    shape, strides = buffer[1 : rank + 1].tolist(), buffer[rank + 1 : 2 * rank + 1].tolist()
    if min(shape, default=0) < 0 or math.prod(filter(None, shape)) >= 1 << 48:
        raise BadInput(f"the ND4J array has the impossible shape {shape}")
    check_if_empty("the ND4J array", shape)
    return shape, strides


def _arranged(values: Array, shape: list[int], strides: list[int]) -> Array:
    """Arranges flat values by their strides, which may be C order, Fortran order or any other axis order."""
    stored = sorted(range(len(shape)), key=lambda axis: -strides[axis])
    arranged = values.reshape([shape[axis] for axis in stored]).transpose(np.argsort(stored))
    for size, stride, actual in zip(shape, strides, arranged.strides, strict=True):
        if size > 1 and len(values) and stride * values.itemsize != actual:
            raise BadInput(f"the ND4J array's strides {strides} do not fit its shape {shape}")
    return np.asarray(arranged, order="C")


def read_nd4j(data: bytes) -> Array:
    reader = Nd4jReader(data)
    array = reader.array()
    reader.expect_the_end()
    return array


def write_nd4j(array: Array) -> bytes:
    """Raises BadInput for a type that ND4J's format lacks."""
    if array.dtype.name not in TYPE_NAMES:
        raise BadInput(f"an ND4J array cannot hold {array.dtype.name}; it holds {', '.join(TYPE_NAMES)}")
    name = TYPE_NAMES[array.dtype.name]
    strides = [math.prod(array.shape[axis + 1 :]) for axis in range(array.ndim)]
    layout = np.array([array.ndim, *array.shape, *strides, _TYPES[name][1], 1, ord("c")], np.int64)
    return _written(layout, "LONG") + _written(array, name)


def _written(values: Array, name: str) -> bytes:
    head = _text(_NEWEST_MODE) + struct.pack(">q", values.size) + _text(name)
    return head + values.astype(values.dtype.newbyteorder(">")).tobytes()


def _text(text: str) -> bytes:
    return struct.pack(">H", len(text)) + text.encode()
