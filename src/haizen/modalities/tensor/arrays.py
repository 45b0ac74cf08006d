"""Arrays from and to JSON values. No conversion here changes a value silently."""

import contextlib
import functools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pybase64

from haizen.core.bare_graph import about_raw_input
from haizen.core.errors import BadInput
from haizen.core.predictor import Signature
from haizen.core.settings import MAX_RANK
from haizen.core.tensors import Array, Tensors, TensorSpec
from haizen.serialization.json_arrays import JsonArray
from haizen.serialization.text import decode_base64, preview

_NON_FINITE = {"NaN", "Infinity", "-Infinity"}
_STRICT_KINDS: dict[str, set[type]] = {"f": {int, float}, "i": {int}, "u": {int}, "b": {bool}}
_FEW_VALUES = 64  # Up to this many, Python checks values faster than NumPy can start to.
_FLOAT32_MAX = float(np.finfo(np.float32).max)


class WrongType(BadInput):
    def __init__(self, spec: TensorSpec, item: Any) -> None:
        super().__init__(f"input {spec} got {preview(item)}")
        self.spec, self.item = spec, item


def to_tensors(values: Any, signature: Signature, is_strict: bool = False) -> Tensors:
    """`values` maps input names to arrays or nested lists. A graph's only input needs no name."""
    values = by_name(values, signature.inputs)
    tensors = {}
    for spec in signature.inputs:
        if spec.name in values:
            array = tensors[spec.name] = to_array(values[spec.name], spec, is_strict)
            if not spec.accepts(array.shape) and not signature.has_loose_shapes:
                raise _wrong_shape(spec, array.shape)
    return tensors


def _wrong_shape(spec: TensorSpec, shape: tuple[int, ...]) -> BadInput:
    message = f"input {spec.name!r} has shape {list(shape)}; expected {spec.shape_text}"
    rows = spec.shape[0] if spec.shape and len(spec.shape) > 1 else None
    if rows and rows > 1 and spec.accepts((rows, *shape[1:])):
        message += f". This graph runs only on {rows} rows at once, and filler rows might change its answers"
    return BadInput(message)


def by_name(values: Any, specs: Sequence[TensorSpec]) -> Mapping[str, Any]:
    names = {spec.name for spec in specs}
    if not isinstance(values, dict) or (is_base64(values) and "b64" not in names):
        if len(specs) != 1:
            refusal = BadInput(f"this model has {len(specs)} inputs, so give each by name: {_listed(specs)}")
            raise about_raw_input(refusal, is_raw_input(values))
        return {specs[0].name: values}
    if values.keys() != names:
        unknown = values.keys() - names
        missing = {spec.name for spec in specs if not spec.is_optional} - values.keys()
        if unknown or missing:
            fault = (
                f"there is no input {min(unknown)[:80]!r}"
                if unknown
                else f"input {min(missing)!r} is missing"
            )
            raise about_raw_input(
                BadInput(f"{fault}; the model takes {_listed(specs)}"), is_raw_input(values)
            )
    return values


def is_raw_input(value: Any) -> bool:
    """Whether the value's first element is a file or a text, and not a number."""
    for _ in range(MAX_RANK + 2):
        if isinstance(value, dict | list) and value:
            value = next(iter(value.values() if isinstance(value, dict) else value))
    if isinstance(value, str):
        return value not in _NON_FINITE and any(map(str.isalpha, value[:100]))
    return value.dtype.kind in "OSU" if isinstance(value, np.ndarray) else isinstance(value, bytes | Path)


def is_base64(value: Any) -> bool:
    return isinstance(value, dict) and len(value) == 1 and isinstance(value.get("b64"), str)


def _listed(specs: Sequence[TensorSpec]) -> str:
    return ", ".join(map(str, specs)) or "no input"


def to_array(value: Any, spec: TensorSpec, is_strict: bool = False) -> Array:
    """Converts a value to the spec's dtype, without checking its shape.

    With `is_strict`, an integer input takes only JSON integers, and numbers and booleans do not stand for
    each other.
    """
    inner = value
    for _ in range(MAX_RANK + 1):
        if not isinstance(inner, list):
            break
        inner = inner[0] if inner else None
    else:
        raise BadInput(f"input {spec} is nested more than {MAX_RANK} deep")
    try:
        return _strings(value, spec) if spec.dtype == "object" else _numbers(value, spec, is_strict)
    except ValueError:
        raise BadInput(f"input {spec} got lists of unequal length or depth") from None
    except BadInput as error:
        about_raw_input(error, is_raw_input(value))
        raise


def _strings(value: Any, spec: TensorSpec) -> Array:
    array = np.asarray(value, dtype=object)
    items = array.ravel().tolist()
    if set(map(type, items)) <= {bytes if spec.holds_bytes else str}:
        return array
    return strings_array([_string(item, spec) for item in items]).reshape(array.shape)


def strings_array(items: Sequence[Any]) -> Array:
    array = np.empty(len(items), object)
    array[:] = items
    return array


def _string(item: Any, spec: TensorSpec) -> str | bytes:
    item = decode_base64(item["b64"]) if is_base64(item) else item
    if not isinstance(item, str | bytes):
        raise BadInput(f"input {spec} takes strings, in lists of equal length; got {preview(item)}")
    try:
        if spec.holds_bytes:
            return item.encode() if isinstance(item, str) else item
        return item if isinstance(item, str) else item.decode()
    except UnicodeError:
        raise BadInput(f"input {spec} takes UTF-8 text; got {preview(item)}") from None


def _numbers(value: Any, spec: TensorSpec, is_strict: bool) -> Array:
    dtype = np.dtype(spec.dtype)
    if type(value) is JsonArray:
        return value.read(lambda items: to_array(items, spec, is_strict))
    if not isinstance(value, np.ndarray):
        # An object array is used because NumPy would otherwise widen every element to the longest string.
        items = np.asarray(value, dtype=object)
        kinds = set(map(type, flat := items.ravel().tolist()))
        is_small = spec.dtype == "float32" and 0 < len(flat) <= _FEW_VALUES and kinds <= _STRICT_KINDS["f"]
        if is_small and max(map(abs, flat)) <= _FLOAT32_MAX:
            return items.astype(dtype)
        del flat
        if JsonArray in kinds:
            return np.stack([to_array(each, spec, is_strict) for each in value])
        if list in kinds:
            raise ValueError("ragged")
        if is_strict and not kinds <= _STRICT_KINDS[dtype.kind]:
            odd = next(item for item in items.ravel() if type(item) not in _STRICT_KINDS[dtype.kind])
            raise WrongType(spec, odd)
        if dtype.kind != "f":
            return _whole_numbers(items, kinds, dtype, spec)
        value = _without_strings(items, kinds, spec)
    array = np.asarray(value)
    if array.dtype == dtype:
        return array
    if array.dtype.kind not in "biuf":
        raise BadInput(f"input {spec} takes numbers; got {array.dtype}")
    try:
        with np.errstate(over="raise", invalid="ignore"):
            converted = array.astype(dtype)
    except FloatingPointError:
        raise BadInput(f"input {spec} got a number too large for {dtype}") from None
    if dtype.kind != "f" and not np.array_equal(converted, array):
        raise BadInput(f"input {spec} got a fraction or a number out of its range")
    return converted


def _without_strings(items: Array, kinds: set[type], spec: TensorSpec) -> Array:
    if not kinds <= {float, int, bool}:
        for item in items.ravel():
            if not isinstance(item, float | int) and not (isinstance(item, str) and item in _NON_FINITE):
                raise BadInput(f"input {spec} takes numbers; got {str(item)[:24]!r}")
    try:
        return items.astype(np.float64)
    except OverflowError:
        raise BadInput(f"input {spec} got a number too large for {spec.dtype}") from None


def _whole_numbers(items: Array, kinds: set[type], dtype: np.dtype[Any], spec: TensorSpec) -> Array:
    """Converts Python's integers directly, since going through float64 would round large ones."""
    low, high = _range_of(dtype)
    flat = items.ravel().tolist()
    is_in_range = kinds <= {int, bool} and low <= min(flat, default=0) and max(flat, default=0) <= high
    for item in () if is_in_range else flat:
        if not isinstance(item, int | float) or not low <= item <= high or item != int(item):
            raise BadInput(f"input {spec} takes whole numbers from {low} to {high}; got {str(item)[:24]!r}")
    return items.astype(dtype)


@functools.cache
def _range_of(dtype: np.dtype[Any]) -> tuple[int, int]:
    return (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def to_value(array: Array) -> Any:
    """Nested lists. JSON has no NaN, infinity or bytes, so those take forms that `to_array` reads back."""
    if array.dtype.hasobject:
        return spelled_strings(array).tolist()
    if array.dtype.kind != "f":
        return array.tolist()
    if math.isfinite(sum(array.ravel().tolist())) if array.size <= _FEW_VALUES else np.isfinite(array).all():
        return array.tolist()
    spelled = array.astype(object)
    spelled[np.isnan(array)] = "NaN"
    spelled[array == np.inf] = "Infinity"
    spelled[array == -np.inf] = "-Infinity"
    return spelled.tolist()


def spelled_strings(array: Array, as_base64: bool = False) -> Array:
    def spelled(item: Any) -> Any:
        if not isinstance(item, bytes):
            return item
        if not as_base64:
            with contextlib.suppress(UnicodeError):
                return item.decode()
        return {"b64": pybase64.b64encode_as_string(item)}

    return strings_array([spelled(item) for item in array.ravel()]).reshape(array.shape)
