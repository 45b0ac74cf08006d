"""Arrays from and to JSON values and NumPy files. No conversion here changes a value silently."""

import functools
import io
import math
import zipfile
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from haizen.core.errors import BadInput, TooLarge, one_line
from haizen.core.settings import MB
from haizen.core.tensors import Array, Tensors, TensorSpec

NPY_MAGIC = b"\x93NUMPY"
ZIP_MAGIC = b"PK\x03\x04"
_MAX_UNPACKED_BYTES = 1000 * MB
_NON_FINITE = {"NaN", "Infinity", "-Infinity"}


def to_tensors(values: Any, specs: Sequence[TensorSpec]) -> Tensors:
    """`values` maps input names to arrays or nested lists. A graph's only input needs no name."""
    values = by_name(values, specs)
    return {spec.name: to_array(values[spec.name], spec) for spec in specs}


def by_name(values: Any, specs: Sequence[TensorSpec]) -> Mapping[str, Any]:
    if not isinstance(values, dict):
        if len(specs) != 1:
            raise BadInput(f"this model has {len(specs)} inputs, so give each by name: {_listed(specs)}")
        return {specs[0].name: values}
    names = {spec.name for spec in specs}
    if values.keys() != names:
        unknown, missing = values.keys() - names, names - values.keys()
        fault = (
            f"there is no input {min(unknown)[:80]!r}" if unknown else f"input {min(missing)!r} is missing"
        )
        raise BadInput(f"{fault}; the model takes {_listed(specs)}")
    return values


def _listed(specs: Sequence[TensorSpec]) -> str:
    return ", ".join(map(str, specs))


def to_array(value: Any, spec: TensorSpec) -> Array:
    try:
        array = _strings(value, spec) if spec.dtype == "object" else _numbers(value, spec)
    except ValueError:
        raise BadInput(f"input {spec} got lists of unequal length or depth") from None
    if not spec.accepts(array.shape):
        raise BadInput(f"input {spec.name!r} has shape {list(array.shape)}; expected {spec.shape_text}")
    return array


def _strings(value: Any, spec: TensorSpec) -> Array:
    array = np.asarray(value, dtype=object)
    if not all(isinstance(item, str) for item in array.ravel()):
        raise BadInput(f"input {spec} takes strings, in lists of equal length")
    return array


def _numbers(value: Any, spec: TensorSpec) -> Array:
    dtype = np.dtype(spec.dtype)
    if dtype.kind == "f" and not isinstance(value, np.ndarray):
        # NumPy widens every element to the longest string that it meets, so it must meet none.
        value = _without_strings(value, spec)
    elif not isinstance(value, np.ndarray):
        return _whole_numbers(np.asarray(value, dtype=object), dtype, spec)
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


def _without_strings(value: Any, spec: TensorSpec) -> Array:
    items = np.asarray(value, dtype=object)
    kinds = set(map(type, items.ravel().tolist()))
    if list in kinds:
        raise ValueError("ragged")
    if not kinds <= {float, int, bool}:
        for item in items.ravel():
            if not isinstance(item, float | int) and not (isinstance(item, str) and item in _NON_FINITE):
                raise BadInput(f"input {spec} takes numbers; got {str(item)[:24]!r}")
    try:
        return items.astype(np.float64)
    except OverflowError:
        raise BadInput(f"input {spec} got a number too large for {spec.dtype}") from None


def _whole_numbers(items: Array, dtype: np.dtype[Any], spec: TensorSpec) -> Array:
    """Straight from Python's integers: a detour through float64 would round large ones."""
    low, high = _range_of(dtype)
    for item in items.ravel().tolist():
        if isinstance(item, list):
            raise ValueError("ragged")
        if not isinstance(item, int | float) or not low <= item <= high or item != int(item):
            raise BadInput(f"input {spec} takes whole numbers from {low} to {high}; got {str(item)[:24]!r}")
    return items.astype(dtype)


@functools.cache
def _range_of(dtype: np.dtype[Any]) -> tuple[int, int]:
    return (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def to_value(array: Array) -> Any:
    """Nested lists. JSON has no NaN or infinity, so those become strings, which `to_array` reads back."""
    if array.dtype.kind != "f" or np.isfinite(array).all():
        return array.tolist()
    spelled = array.astype(object)
    spelled[np.isnan(array)] = "NaN"
    spelled[array == np.inf] = "Infinity"
    spelled[array == -np.inf] = "-Infinity"
    return spelled.tolist()


def read_numpy(data: bytes) -> Array | Tensors:
    """A .npy or .npz file. Nothing is unpickled, and nothing is allocated on a header's word."""
    try:
        if data.startswith(NPY_MAGIC):
            return _read_npy(data)
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if sum(member.file_size for member in archive.infolist()) > _MAX_UNPACKED_BYTES:
                raise TooLarge(f"the .npz file unpacks to more than {_MAX_UNPACKED_BYTES // MB} MB")
            return {name.removesuffix(".npy"): _read_npy(archive.read(name)) for name in archive.namelist()}
    except (BadInput, TooLarge):
        raise
    except Exception as error:
        raise BadInput(f"not a valid NumPy file: {one_line(error)}") from None


def _read_npy(data: bytes) -> Array:
    stream = io.BytesIO(data)
    version = np.lib.format.read_magic(stream)
    read = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
    shape, fortran_order, dtype = read(stream)
    if dtype.hasobject:
        raise BadInput("the NumPy file holds pickled objects, which are never loaded")
    expected, arrived = math.prod(shape) * dtype.itemsize, len(data) - stream.tell()
    if expected != arrived:
        raise BadInput(f"a {dtype} array of shape {list(shape)} needs {expected} bytes; {arrived} arrived")
    flat = np.frombuffer(data, dtype, offset=stream.tell())
    return np.asarray(flat.reshape(shape, order="F" if fortran_order else "C"), order="C")


def write_npz(tensors: Tensors) -> bytes:
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name, array in tensors.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array.astype(str) if array.dtype.hasobject else array, allow_pickle=False)
    return stream.getvalue()
