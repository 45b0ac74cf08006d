"""Reads an argument from a request, and validates it against its type hint."""

import dataclasses
import inspect
import json
import sys
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np

from haizen.core.bare_graph import about_raw_input
from haizen.core.errors import BadInput, SetupError, one_line
from haizen.core.predictor import Parameter, Signature
from haizen.core.tensors import Array, TensorSpec
from haizen.modalities.conversions import convert
from haizen.modalities.tensor.arrays import to_array
from haizen.modalities.tensor.numpy_files import NPY_MAGIC, read_numpy
from haizen.runtime.python.hints import (
    Schema,
    dtype_in,
    holds_images,
    is_a,
    schema_of,
    takes_of,
    uses_pydantic,
    without_wrappers,
)
from haizen.serialization.json_arrays import JsonArray
from haizen.serialization.json_bodies import RepeatedKey, parse_body
from haizen.serialization.text import ascii_start, decode_base64, decode_text, preview

_SUPPORTED = "str, bytes, PIL.Image.Image, numpy.ndarray, a dataclass, a pydantic model or JSON's own types"
_AN_IMAGE = Signature("image", "image", "value")


class Reader:
    """`read` takes a JSON value, or the bytes of a body, a form field or a query parameter."""

    def __init__(self, name: str, hint: Any, reference: str, components: Schema) -> None:
        self._name, self._hint = name, hint
        self._core = core = without_wrappers(hint)
        self.parameter = Parameter(name, takes_of(core))
        self.holds_images = holds_images(hint)
        self._validate: Callable[[Any], Any] = self._by_msgspec
        try:
            self.schema = schema_of(hint, reference, components)
        except Exception as error:
            shown = inspect.formatannotation(hint)
            raise SetupError(
                f"a parameter's type must be made of {_SUPPORTED}; "
                f"{name!r} is {shown} ({one_line(error, 120)})"
            ) from None
        if uses_pydantic(hint):
            self._validate = _pydantic_validator(hint)

    def read(self, raw: Any) -> Any:
        takes = self.parameter.takes
        try:
            if takes == "text" and raw is not None:
                return self._validate(_text(raw))
            if takes == "bytes" and raw is not None:
                return self._validate(_bytes(raw))
            if isinstance(raw, bytes) and takes in ("object", "value"):
                return self._from_bytes(raw)
            if isinstance(raw, JsonArray) and self._validate != self._by_msgspec:
                raw = raw.tolist()
            return self._validate(raw)
        except msgspec.ValidationError as error:
            raise BadInput(f"{self._name}: {str(error).replace('`$', f'`{self._name}')}") from None
        except BadInput as error:
            raise BadInput(f"{self._name}: {error}") from None

    def _from_bytes(self, data: bytes) -> Any:
        """Parses the bytes as JSON or else as text, so `?n=3` is a number and `?colour=red` is a string."""
        try:
            value = parse_body(data)
        except RepeatedKey:
            raise
        except BadInput as error:
            if self._core is Any:
                return _text_or_bytes(data)
            if self.parameter.takes == "object":
                raise BadInput(f"expected one JSON object with all its fields, but it is {error}") from None
            word = decode_text(data)
            return self._validate(
                {"True": True, "False": False}.get(word, word) if self._core is bool else word
            )
        try:
            return self._validate(value)
        except (msgspec.ValidationError, BadInput) as error:
            try:
                return self._validate(decode_text(data))
            except (msgspec.ValidationError, BadInput):
                raise error from None

    def _by_msgspec(self, value: Any) -> Any:
        converted = msgspec.convert(value, self._hint, dec_hook=_read_custom, str_keys=True)
        _refuse_unknown_fields(value, converted)
        return converted


def _pydantic_validator(hint: Any) -> Callable[[Any], Any]:
    pydantic = sys.modules["pydantic"]
    adapter = pydantic.TypeAdapter(hint) if hasattr(pydantic, "TypeAdapter") else None

    def validate(value: Any) -> Any:
        try:
            if adapter is None:
                return pydantic.parse_obj_as(hint, value)
            if isinstance(value, bytes):
                return adapter.validate_python(value)
            return adapter.validate_json(json.dumps(value))  # A strict model takes a tuple only from JSON.
        except pydantic.ValidationError as error:
            faults = [(".".join(map(str, each["loc"])), each["msg"]) for each in error.errors()[:5]]
            raise BadInput("; ".join(": ".join(filter(None, fault)) for fault in faults)[:1000]) from None

    return validate


def _read_custom(hint: Any, raw: Any) -> Any:
    if takes_of(hint) == "image":
        from haizen.modalities.image.decode import ImageFile

        return ImageFile(image_file_in(raw)).upright()
    if is_a(hint, "torch", "Tensor"):
        array = _array(raw, None)
        return sys.modules["torch"].from_numpy(array.astype("float32") if array.dtype == "float64" else array)
    return _array(raw, dtype_in(hint))


def image_file_in(raw: Any) -> bytes:
    data: bytes = convert(raw, "blob" if isinstance(raw, bytes) else "value", _AN_IMAGE)
    return data


def _array(raw: Any, dtype: str | None) -> Array:
    if isinstance(raw, bytes):
        raw = read_numpy(raw) if raw.startswith(NPY_MAGIC) else _json_array(raw)
    if isinstance(raw, JsonArray) and dtype is None:
        # In a JSON array of scalars, only true, false and null contain "u" or "l", and an integer never
        # contains any of ".eENI".
        has_booleans = raw.holds_any(b"ul")
        dtype = None if has_booleans else "float64" if raw.holds_any(b".eENI") else "int64"
        raw = raw.tolist() if has_booleans else raw
    if isinstance(raw, np.ndarray):
        return (to_array(raw, TensorSpec("array", dtype, None)) if dtype else raw).copy()
    if dtype is None:
        try:
            kinds = set(map(type, np.asarray(raw, dtype=object).ravel().tolist()))
        except ValueError:
            kinds = set()
        dtype = "bool" if kinds == {bool} else "int64" if kinds == {int} else "float64"
    return to_array(raw, TensorSpec("array", dtype, None))


def _json_array(data: bytes) -> Any:
    try:
        return parse_body(data, lambda keys: not keys)
    except BadInput as error:
        about_raw_input(error, ascii_start(data)[:1] not in (b"{", b"["))
        raise


def _text(raw: Any) -> Any:
    if isinstance(raw, dict) and len(raw) == 1 and next(iter(raw)) in ("text", "data", "b64"):
        raw = _bytes(raw) if "b64" in raw else next(iter(raw.values()))
    return decode_text(raw) if isinstance(raw, bytes) else raw


def _bytes(raw: Any) -> bytes:
    encoded = raw["b64"] if isinstance(raw, dict) and raw.keys() == {"b64"} else raw
    if not isinstance(encoded, bytes | str):
        raise BadInput(f'in JSON, bytes are base64 or {{"b64": "..."}}; got {preview(raw)}')
    return encoded if isinstance(encoded, bytes) else decode_base64(encoded)


def _text_or_bytes(data: bytes) -> str | bytes:
    try:
        return decode_text(data)
    except BadInput:
        return data


def _refuse_unknown_fields(value: Any, converted: Any) -> None:
    """Refuses unknown fields, because a misspelt optional field would silently take its default."""
    pairs: list[tuple[Any, Any]] = []
    if isinstance(value, dict) and dataclasses.is_dataclass(converted):
        names = [field.name for field in dataclasses.fields(converted)]
        if unknown := value.keys() - names:
            raise BadInput(f"there is no field {preview(min(unknown))}; the fields are: {', '.join(names)}")
        pairs = [(item, getattr(converted, key, None)) for key, item in value.items()]
    elif isinstance(value, dict) and isinstance(converted, dict):
        pairs = [(item, converted.get(key)) for key, item in value.items()]
    elif isinstance(value, list) and isinstance(converted, list | tuple):
        pairs = list(zip(value, converted, strict=False))
    for given, made in pairs:
        if isinstance(given, dict | list) and given is not made:
            _refuse_unknown_fields(given, made)
