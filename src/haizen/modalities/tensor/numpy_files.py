"""Reads and writes .npy and .npz files. Nothing is unpickled, and declared sizes are never trusted."""

import io
import math
import sys
import zipfile

import numpy as np

from haizen.core.errors import BadInput, TooLarge, one_line
from haizen.core.settings import MAX_RANK, MB
from haizen.core.tensors import Array, Tensors
from haizen.serialization.bounds import MAX_UNPACKED_BYTES, check_if_empty
from haizen.serialization.zips import read_member

NPY_MAGIC = b"\x93NUMPY"
ZIP_MAGIC = b"PK\x03\x04"
_MAX_ARRAYS = 10_000
_ZIP_ENTRY = b"PK\x01\x02"


def read_numpy(data: bytes) -> Array | Tensors:
    try:
        return _read_npy(data) if data.startswith(NPY_MAGIC) else _read_npz(data)
    except (BadInput, TooLarge):
        raise
    except Exception as error:
        raise BadInput(f"not a valid NumPy file: {one_line(error)}") from None


def _read_npz(data: bytes) -> Tensors:
    if data.count(_ZIP_ENTRY) > _MAX_ARRAYS:  # ZipFile would make an object for each entry as it opens.
        raise TooLarge(f"the .npz file has more than {_MAX_ARRAYS:,} arrays")
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = {each.filename.removesuffix(".npy"): each for each in archive.infolist()}
        if len(members) != len(archive.infolist()):
            raise BadInput("the .npz file gives an array twice")
        if sum(each.file_size for each in members.values()) > MAX_UNPACKED_BYTES:
            raise TooLarge(f"the .npz file unpacks to more than {MAX_UNPACKED_BYTES // MB} MB")
        return {name: _read_npy(read_member(archive, each)) for name, each in members.items()}


def _read_npy(data: bytes) -> Array:
    stream = io.BytesIO(data)
    version = np.lib.format.read_magic(stream)
    read = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
    shape, fortran_order, dtype = read(stream)
    if dtype.hasobject:
        raise BadInput("the NumPy file holds pickled objects, which are never loaded")
    if len(shape) > MAX_RANK:
        raise BadInput(f"the NumPy array has {len(shape)} axes; the limit is {MAX_RANK}")
    check_if_empty("the NumPy array", shape)
    expected, arrived = math.prod(shape) * dtype.itemsize, len(data) - stream.tell()
    if expected != arrived:
        raise BadInput(f"a {dtype} array of shape {list(shape)} needs {expected} bytes; {arrived} arrived")
    flat = np.frombuffer(data, dtype, offset=stream.tell())
    _check_characters(flat)
    return np.asarray(flat.reshape(shape, order="F" if fortran_order else "C"), order="C")


def _check_characters(array: Array) -> None:
    """Refuses invalid code points, since NumPy accepts any four bytes as a character and Python does not."""
    for field in array.dtype.names or ():
        _check_characters(array[field])
    if array.dtype.kind == "U":
        codes = np.ascontiguousarray(array).view(f"{array.dtype.str[0]}u4")
        if ((codes > sys.maxunicode) | (codes >> 11 == 0xD800 >> 11)).any():
            raise BadInput("the NumPy file's strings hold numbers that are no characters")


def write_npz(tensors: Tensors) -> bytes:
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name, array in tensors.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, without_objects(array), allow_pickle=False)
    return stream.getvalue()


def without_objects(array: Array) -> Array:
    if not array.dtype.hasobject:
        return array
    return array.astype(bytes if array.size and isinstance(array.flat[0], bytes) else str)
