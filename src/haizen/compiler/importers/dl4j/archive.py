"""The members of a ModelSerializer zip."""

import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from haizen.compiler.importers.dl4j.formats import COEFFICIENTS, CONFIGURATION
from haizen.core.errors import BadInput, SetupError, one_line
from haizen.core.tensors import Array
from haizen.modalities.tensor.nd4j import read_nd4j
from haizen.serialization.text import parse_json
from haizen.serialization.zips import CORRUPTION, read_member

NORMALIZER = "normalizer.bin"
_MAX_BYTES = 2**31 - 2**24  # This is about the most that one ONNX graph can hold.
# Real weights never compress this much, so a large member that does is a zip bomb.
_MAX_RATIO, _ANY_RATIO_BYTES = 100, 32 * 2**20


@dataclass(frozen=True)
class Archive:
    configuration: Any
    coefficients: Array
    normalizer: bytes | None


def read_archive(path: Path) -> Archive:
    try:
        with zipfile.ZipFile(path) as archive:
            members = {member.filename.rpartition("/")[2]: member for member in archive.infolist()}
            if "noParams.marker" in members:
                raise SetupError("the network was saved before init(), so it has no weights")
            if "preprocessor.bin" in members:
                raise SetupError("haizen does not read preprocessor.bin, which is a serialised Java object")
            if missing := [name for name in (CONFIGURATION, COEFFICIENTS) if name not in members]:
                raise SetupError(f"a DL4J zip needs {missing[0]}, and this has none")
            wanted = members.keys() & {CONFIGURATION, COEFFICIENTS, NORMALIZER}
            contents = {name: _unpacked(archive, members[name], path.stat().st_size) for name in wanted}
    except (*CORRUPTION, OSError) as error:
        raise SetupError(f"the zip is corrupt or locked: {one_line(error)}") from error
    try:
        configuration = parse_json(contents[CONFIGURATION])
    except BadInput as error:
        raise SetupError(f"{CONFIGURATION}: {error}") from error
    return Archive(configuration, _coefficients(contents[COEFFICIENTS]), contents.get(NORMALIZER))


def _unpacked(archive: zipfile.ZipFile, member: zipfile.ZipInfo, zip_size: int) -> bytes:
    if member.file_size > max(_ANY_RATIO_BYTES, _MAX_RATIO * zip_size):
        raise SetupError(
            f"{member.filename} would unpack to {member.file_size:,} bytes from a zip of {zip_size:,}, "
            "as a zip bomb does"
        )
    if member.file_size > _MAX_BYTES:
        raise SetupError(f"{member.filename} has {member.file_size:,} bytes; the limit is {_MAX_BYTES:,}")
    return read_member(archive, member)


def _coefficients(data: bytes) -> Array:
    try:
        row = read_nd4j(data)
    except BadInput as error:
        raise SetupError(f"{COEFFICIENTS}: {error}") from error
    if row.dtype.kind != "f" or row.size not in row.shape:
        raise SetupError(f"{COEFFICIENTS} must be one row of floats, but is {row.dtype} {list(row.shape)}")
    return row.ravel()
