"""The protocol's tensors, whichever transport carries them."""

import struct
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from haizen.core.errors import BadInput
from haizen.core.messages import Headers, Target
from haizen.core.predictor import Call, Description
from haizen.core.tensors import Array, Tensors
from haizen.modalities.tensor import raw_tensors
from haizen.modalities.tensor.arrays import strings_array
from haizen.modalities.tensor.signatures import default_signature
from haizen.modalities.tensor_view import call_with, check_wanted, outputs_of, signature_taking
from haizen.protocols.open_inference.common import DATATYPES, find_signature
from haizen.serialization.text import preview

Parameters = Mapping[str, Any]
Wanted = Sequence[tuple[str, Parameters]]  # The outputs that a request names.

_DTYPES = {datatype: dtype for dtype, datatype in DATATYPES.items()}
_LENGTH = struct.Struct("<I")


def dtype_named(name: str, datatype: str, parameters: Parameters) -> str:
    _refuse_shared_memory(name, parameters)
    if datatype not in _DTYPES:
        raise BadInput(
            f"input {name!r} has the datatype {preview(datatype)}; expected one of {', '.join(_DTYPES)}"
        )
    return _DTYPES[datatype]


def _refuse_shared_memory(name: str, parameters: Parameters) -> None:
    if "shared_memory_region" in parameters:
        raise BadInput(f"{name!r} names shared memory, which this server does not use; send the data itself")


def from_binary(name: str, dtype: str, shape: Sequence[int], data: bytes | memoryview) -> Array:
    if dtype != "object":
        return raw_tensors.from_bytes(name, dtype, shape, data)
    count, items, end = raw_tensors.count_of(name, shape), list[bytes](), 0
    while len(items) < count and end + _LENGTH.size <= len(data):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(data, end)[0]
        items.append(bytes(data[start:end]))
    if len(items) != count or end != len(data):
        raise BadInput(
            f"input {name!r} of shape {list(shape)} needs {count} strings, each after its 4-byte length; "
            f"the {len(data)} bytes that arrived are not that"
        )
    return strings_array(items).reshape(shape)


def to_binary(array: Array) -> bytes:
    if raw_tensors.dtype_of(array) != "object":
        return array.tobytes()
    items = map(raw_tensors.as_bytes, array.ravel().tolist())
    return b"".join(part for item in items for part in (_LENGTH.pack(len(item)), item))


def call_for(
    target: Target,
    description: Description,
    inputs: Sequence[tuple[str, Array]],
    parameters: Parameters,
    headers: Headers,
) -> Call:
    tensors = dict(inputs)
    if len(tensors) != len(inputs):
        raise BadInput(f"the request gives an input twice: {[name for name, _ in inputs][:20]}")
    if parameters.get("sequence_id"):
        raise BadInput("the request is part of a sequence, and this server keeps no state for sequences")
    named = (
        find_signature(description, target.signature) if target.signature else default_signature(description)
    )
    signature = signature_taking(description, named, tensors)
    return call_with(signature, tensors, parameters, headers)


def wanted_outputs(target: Target, call: Call, answers: list[Any], wanted: Wanted) -> Tensors:
    outputs = outputs_of(call, answers)
    check_wanted([name for name, _ in wanted], outputs)
    chosen = {}
    for name, parameters in wanted:
        _refuse_shared_memory(name, parameters)
        count = parameters.get("classification")
        scores = outputs[name].reshape(-1) if count and target.is_unbatched else outputs[name]
        chosen[name] = _best_classes(name, scores, count) if count else scores
    return chosen or outputs


def _best_classes(name: str, scores: Array, count: Any) -> Array:
    """Triton's classification extension: "score:index" for the best of each row."""
    if type(count) is not int or count < 0 or scores.dtype.hasobject or not scores.size:
        raise BadInput(
            f"classification takes a count and an output of numbers; got {preview(count)} for {name!r}"
        )
    rows = scores.reshape(len(scores) if scores.ndim > 1 else 1, -1)
    best = np.argsort(-rows.astype(np.float64), axis=1, kind="stable")[:, :count]
    items = strings_array(
        [f"{row[index]}:{index}" for row, order in zip(rows, best, strict=True) for index in order]
    )
    return items.reshape(best.shape) if scores.ndim > 1 else items
