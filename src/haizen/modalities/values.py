"""What a Python function returns, as JSON or as a file."""

import io
import math
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec
import numpy as np

from haizen.core.errors import ModelError, one_line
from haizen.core.tensors import Array
from haizen.modalities.foreign_types import is_instance_of
from haizen.modalities.tensor.arrays import to_value
from haizen.modalities.vectors import Vector
from haizen.serialization.json_arrays import JsonArray

_PLAIN_TYPES: dict[type, Any] = {Mapping: dict, str: str, float: float, int: int, range: list}


class File(NamedTuple):
    media_type: bytes
    data: bytes


class Picture(bytes):
    """An image file that knows its type."""

    media_type: str

    def __new__(cls, data: bytes, media_type: str = "") -> "Picture":
        picture = super().__new__(cls, data)
        picture.media_type = media_type
        return picture


class EncodedImage(Picture):
    """A PIL image that a function returned, already as the PNG that a reply would hold."""


def with_images_encoded(value: Any, depth: int = 3) -> Any:
    """Replaces the PIL images in an answer with PNG files, which take far less memory.

    It looks only `depth` levels deep, since answers keep their images near the top.
    """
    kind = type(value)
    if "PIL.Image" not in sys.modules or kind in (str, int, float):
        return value
    if kind is dict and depth:
        return {key: with_images_encoded(each, depth - 1) for key, each in value.items()}
    if kind in (list, tuple) and depth and value and type(value[0]) not in (int, float):
        return kind([with_images_encoded(each, depth - 1) for each in value])
    if is_instance_of(value, "PIL.Image", "Image") and value.mode in ("RGB", "RGBA", "L", "LA"):
        return EncodedImage(as_file(value).data, "image/png")  # type: ignore[union-attr]
    return value


def as_file(value: Any) -> File | None:
    if isinstance(value, Picture):
        return File(value.media_type.encode(), bytes(value))
    if isinstance(value, bytes | bytearray | memoryview):
        return File(b"application/octet-stream", bytes(value))
    if is_instance_of(value, "PIL.Image", "Image"):
        stream = io.BytesIO()
        (value.convert("RGB") if value.mode in ("CMYK", "YCbCr", "HSV") else value).save(stream, "PNG")
        return File(b"image/png", stream.getvalue())
    return None


def to_json(value: Any) -> bytes:
    """Encodes a value as JSON. Bytes and images within it become base64 strings."""
    try:
        encoded = msgspec.json.encode(value, enc_hook=_encodable)
        if b"null" in encoded:  # msgspec also writes NaN and infinity as null.
            encoded = msgspec.json.encode(_spelled(msgspec.to_builtins(value, enc_hook=_plain)))
    except (TypeError, ValueError, RecursionError) as error:
        raise ModelError(f"the model's answer cannot be sent as JSON: {one_line(error)}") from None
    return encoded


def as_array(value: Any) -> Array | None:
    if is_instance_of(value, "torch", "Tensor"):
        is_odd_float = value.is_floating_point() and value.element_size() < 4
        value = (value.float() if is_odd_float else value).detach().cpu().numpy()
    return np.asarray(value) if isinstance(value, np.ndarray | np.generic) else None


def _encodable(value: Any) -> Any:
    return value.as_json() if type(value) is Vector else _plain(value)


def _plain(value: Any) -> Any:
    if (array := as_array(value)) is not None:
        return to_value(array)
    if isinstance(value, JsonArray):  # A function's argument takes this form when it is captured.
        return value.tolist()
    if is_instance_of(value, "pydantic", "BaseModel"):
        return value.model_dump(mode="json", by_alias=True) if hasattr(value, "model_dump") else value.dict()
    if file := as_file(value):
        return file.data
    for kind, plain in _PLAIN_TYPES.items():
        if isinstance(value, kind):
            return plain(value)
    raise TypeError(f"it holds a {type(value).__name__}")


def _spelled(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return to_value(np.asarray(value))
    if isinstance(value, dict):
        return {key: _spelled(item) for key, item in value.items()}
    return [_spelled(item) for item in value] if isinstance(value, list | tuple) else value
