"""Tensors as a type, a shape and flat data. The size is checked before anything is allocated."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from haizen.core.errors import BadInput, TooLarge
from haizen.core.settings import MAX_RANK, MB
from haizen.core.tensors import ITEM_BYTES, Array
from haizen.serialization.bounds import check_if_empty

_MAX_SIZE = 2**31


def count_of(name: str, shape: Sequence[int]) -> int:
    if len(shape) > MAX_RANK:
        raise BadInput(f"input {name!r} has {len(shape)} axes; the limit is {MAX_RANK}")
    if min(shape, default=0) < 0:
        raise BadInput(f"input {name!r} has shape {list(shape)}; a request's sizes must be 0 or more")
    if math.prod(size or 1 for size in shape) > _MAX_SIZE:
        raise BadInput(f"input {name!r} has shape {list(shape)}, which no request can fill")
    check_if_empty(f"input {name!r}", shape)
    return math.prod(shape)


def from_bytes(name: str, dtype: str, shape: Sequence[int], data: bytes | memoryview) -> Array:
    needed = count_of(name, shape) * ITEM_BYTES[dtype]
    if len(data) != needed:
        raise BadInput(
            f"input {name!r}, {dtype} of shape {list(shape)}, needs {needed} bytes; {len(data)} arrived"
        )
    flat = np.frombuffer(data, np.uint8) != 0 if dtype == "bool" else np.frombuffer(data, dtype)
    return np.require(flat, requirements="A").reshape(shape)


def shaped(name: str, flat: Array, shape: Sequence[int]) -> Array:
    if flat.size != (needed := count_of(name, shape)):
        raise BadInput(f"input {name!r} of shape {list(shape)} needs {needed} values; {flat.size} arrived")
    return flat.reshape(shape)


def check_size(name: str, size: int, limit: int) -> None:
    if size > limit:
        raise TooLarge(
            f"with {name!r} the inputs fill {size:,} bytes; the limit is {limit / MB:g} MB (--max-body-mb)"
        )


def from_list(name: str, dtype: str, holder: Any, field: str) -> Array:
    """Returns a protobuf message's repeated numeric field as a flat array.

    It may clear `holder`'s other fields.
    """
    values = getattr(holder, field)
    count = len(values)
    if dtype in ("float32", "float64"):
        # Packed floats are stored as raw bytes, so with the other fields cleared the serialised message ends
        # with the array.
        for other, _ in holder.ListFields():
            if other.name != field:
                holder.ClearField(other.name)
        holder.DiscardUnknownFields()
        data = holder.SerializeToString()
        return from_bytes(name, dtype, (count,), memoryview(data)[len(data) - count * ITEM_BYTES[dtype] :])
    wide = np.array(values[:], "uint64" if dtype == "uint64" else "int64")
    narrow = wide.astype(dtype)
    if (wrong := np.flatnonzero(narrow != wide)).size:
        raise BadInput(f"input {name!r} is {dtype}, which cannot hold {wide[wrong[0]]}")
    return narrow


def as_bytes(item: str | bytes) -> bytes:
    return item if isinstance(item, bytes) else item.encode(errors="replace")


def dtype_of(array: Array) -> str:
    return "object" if array.dtype.kind in "OSU" else array.dtype.name
