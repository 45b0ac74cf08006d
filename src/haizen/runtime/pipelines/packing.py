"""Serialises values for a step in another process, which may have another version of NumPy."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np

from haizen.core.errors import HaizenError, ModelError, one_line
from haizen.core.messages import Request, Result, error_result
from haizen.core.predictor import Call, Description
from haizen.modalities.values import Picture, as_array
from haizen.runtime.codec import Encode
from haizen.runtime.pipelines import pictures
from haizen.runtime.pipelines.values import Unfit, instance_of, value_of

_ARRAY, _SCALAR, _OBJECTS, _PICTURE, _PIXELS, _IMAGE_FILE, _REQUEST, _TUPLE = range(8)
_SCALARS = frozenset((str, int, float, bool, bytes, bytearray, type(None)))
_RAW_MODES = ("RGB", "RGBA", "L", "CMYK", "F")


def pack(value: Any) -> bytes:
    try:
        return msgspec.msgpack.encode(_marked(value))
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise ModelError(f"a value cannot pass between processes: {one_line(error)}") from None


def unpack(data: bytes | memoryview) -> Any:
    return msgspec.msgpack.decode(data, ext_hook=_restored)


def _marked(value: Any) -> Any:
    """Converts a value to types that msgpack can carry. Raises TypeError for an unsupported type."""
    kind = type(value)
    if kind in _SCALARS:
        return value
    if kind is list:
        return [_marked(each) for each in value]
    if isinstance(value, Mapping):
        return {_marked(key): _marked(each) for key, each in value.items()}
    if dataclasses.is_dataclass(value):
        return {field.name: _marked(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if hasattr(value, "model_dump"):
        return _marked(value.model_dump())
    code, *parts = _extension(value)
    return msgspec.msgpack.Ext(code, msgspec.msgpack.encode(_marked(parts)))


def _extension(value: Any) -> tuple[Any, ...]:
    if type(value) in (tuple, Request):
        return _TUPLE if type(value) is tuple else _REQUEST, *value
    if isinstance(value, Picture):
        return _PICTURE, bytes(value), value.media_type
    if pictures.is_opened(value):
        is_raw = value.mode in _RAW_MODES
        return (
            (_PIXELS, value.mode, value.size, value.tobytes())
            if is_raw
            else (_IMAGE_FILE, pictures.file_of(value))
        )
    array = None if isinstance(value, np.ma.MaskedArray) else as_array(value)
    if array is None or array.dtype.kind == "V":
        raise TypeError(f"it holds a {type(value).__name__}{' of records' * (array is not None)}")
    if array.dtype.hasobject:
        return _OBJECTS, array.ravel().tolist(), array.shape
    return _SCALAR if isinstance(value, np.generic) else _ARRAY, array.tobytes(), array.dtype.str, array.shape


def _restored(code: int, data: memoryview) -> Any:
    parts = unpack(data)
    if code in (_ARRAY, _SCALAR):
        array = np.frombuffer(parts[0], parts[1]).reshape(parts[2]).copy()
        return array if code == _ARRAY else array[()]
    if code == _OBJECTS:
        return np.fromiter(parts[0], object).reshape(parts[1])
    if code in (_PIXELS, _IMAGE_FILE):
        import io

        from PIL import Image

        return Image.frombytes(*parts) if code == _PIXELS else Image.open(io.BytesIO(parts[0]))
    return Picture(*parts) if code == _PICTURE else Request(*parts) if code == _REQUEST else tuple(parts)


class StepCodec:
    """The codec of a step that runs in its own workers. Only the front can select it, never a client."""

    def decode(self, request: Request, description: Description) -> tuple[Call, Encode]:
        signature, (given, parameters, keeps_bytes) = description.signatures[0], unpack(request.body)

        def encode(call: Call, answers: list[Any]) -> Result:
            return Result(200, [], pack([value_of(answers[0], signature, keeps_bytes), call.notices]))

        return Call(signature, [instance_of(given, signature)], parameters), encode

    def encode_error(self, error: HaizenError) -> Result:
        return error_result(error)


def error_in(status: int, body: bytes) -> HaizenError:
    told = json.loads(body)["error"]
    error = (Unfit if told["code"] == Unfit.code else HaizenError)(told["message"])
    error.status, error.code = status, told["code"]
    return error
