"""TensorProto to and from arrays, with no Python loop over numbers."""

from typing import Any

import numpy as np

from haizen.core.errors import BadInput
from haizen.core.tensors import ITEM_BYTES, Array, Tensors
from haizen.modalities.tensor import raw_tensors
from haizen.modalities.tensor.arrays import strings_array
from haizen.protocols.protos import tensorflow
from haizen.protocols.tfserving.common import TYPES

_DATA_TYPES = tensorflow.TensorProto.DESCRIPTOR.fields_by_name["dtype"].enum_type
_BY_NUMBER = {_DATA_TYPES.values_by_name[name].number: dtype for dtype, (name, _) in TYPES.items()}
_LISTS = {field for _, field in TYPES.values()}
_PACKED_TAGS = {"float32": b"\x2a", "float64": b"\x32"}


def read_tensors(protos: Any, limit: int) -> Tensors:
    tensors, size = {}, 0
    for name, proto in protos.items():
        if (dtype := _BY_NUMBER.get(proto.dtype)) is None:
            known = _DATA_TYPES.values_by_number.get(proto.dtype)
            raise BadInput(
                f"input {name[:80]!r} is {known.name if known else proto.dtype}, which no model takes"
            )
        shape = [each.size for each in proto.tensor_shape.dim]
        count, strings = raw_tensors.count_of(name[:80], shape), proto.string_val
        # The size comes from the shape, since the last value is repeated to fill it.
        size += count * ITEM_BYTES.get(dtype, 8) + (
            max(count - len(strings), 0) * len(strings[-1]) if strings else 0
        )
        raw_tensors.check_size(name[:80], size, limit)
        tensors[name] = _read(name[:80], proto, dtype, shape, count)
    return tensors


def _read(name: str, proto: Any, dtype: str, shape: list[int], count: int) -> Array:
    type_name, field = TYPES[dtype]
    if dtype != "object" and (content := proto.tensor_content):
        return raw_tensors.from_bytes(name, dtype, shape, content)
    if strays := [each for each in ("tensor_content", *_LISTS - {field}) if len(getattr(proto, each))]:
        raise BadInput(
            f"input {name!r} is {type_name}, so its values belong in {field}; they are in {strays[0]}"
        )
    if dtype == "object":
        flat = strings_array(proto.string_val[:])
    elif dtype == "float16":
        flat = raw_tensors.from_list(name, "uint16", proto, field).view(np.float16)
    else:
        flat = raw_tensors.from_list(name, dtype, proto, field)
    # TensorFlow's rule is to repeat the last value, or a zero. Its own encoder relies on that.
    if flat.size < count:
        filler = flat[-1:] if flat.size else strings_array([b""]) if dtype == "object" else np.zeros(1, dtype)
        flat = np.concatenate([flat, filler.repeat(count - flat.size)])
    return raw_tensors.shaped(name, flat, shape)


def write_tensor(array: Array, proto: Any) -> None:
    dtype = raw_tensors.dtype_of(array)
    proto.dtype, field = TYPES[dtype]
    proto.tensor_shape.SetInParent()
    for size in array.shape:
        proto.tensor_shape.dim.add(size=size)
    if dtype in _PACKED_TAGS:
        proto.MergeFromString(_PACKED_TAGS[dtype] + _varint(array.nbytes) + array.tobytes())
    elif dtype == "object":
        proto.string_val.extend(map(raw_tensors.as_bytes, array.ravel().tolist()))
    else:
        getattr(proto, field).extend(
            (array.view(np.uint16) if dtype == "float16" else array).ravel().tolist()
        )


def _varint(number: int) -> bytes:
    groups = [(number >> shift) & 0x7F for shift in range(0, max(number.bit_length(), 1), 7)]
    return bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])
