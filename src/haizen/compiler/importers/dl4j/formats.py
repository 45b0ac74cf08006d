"""Recognise DL4J's and SameDiff's files by their contents. This runs at every start, so it stays light."""

import mmap
import struct
from collections.abc import Collection
from pathlib import Path

from haizen.core.errors import SetupError

CONFIGURATION, COEFFICIENTS = "configuration.json", "coefficients.bin"
# In a folder, only these are opened: looking at a remote file means fetching it.
SUFFIXES = (".zip", ".bin", ".dl4j", ".model", ".net", ".fb", ".sdz", ".sdnb", "")
_IN_SAMEDIFFS_ZIP = ("samediff.fb", ".sdnb")
_VARIABLES, _NODES, _SETTINGS = 1, 2, 4  # Fields of SameDiff's FlatGraph table.


def is_dl4j(zip_members: Collection[str]) -> bool:
    return COEFFICIENTS in zip_members or (CONFIGURATION in zip_members and "noParams.marker" in zip_members)


def is_samediff(path: Path, zip_members: Collection[str]) -> bool:
    if zip_members or not path.stat().st_size:
        return any(name.endswith(_IN_SAMEDIFFS_ZIP) for name in zip_members)
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return data[:4] == b"SDNB" or _is_a_flat_graph(data)


def refusal_of_samediff(source: str) -> SetupError:
    return SetupError(
        f"{source} is a SameDiff graph, which haizen does not read. Of DL4J's files it reads the zip of a "
        "MultiLayerNetwork or a ComputationGraph; if the graph came from ONNX or TensorFlow, serve that file"
    )


def _is_a_flat_graph(data: mmap.mmap) -> bool:
    """Whether the data looks like a SameDiff graph.

    That FlatBuffers file has no magic number, so this checks that its root table has a graph's fields.
    """

    def number(layout: str, position: int) -> int:
        if position < 0:
            raise struct.error
        return int(struct.unpack_from(f"<{layout}", data, position)[0])

    try:
        table = number("I", 0)
        fields = table - number("i", table)
        count = (number("H", fields) - 4) // 2
        if table > 256 or not _SETTINGS < count <= 16 or data[4:8].isalnum():
            return False
        offsets = [number("H", fields + 4 + 2 * field) for field in (_VARIABLES, _NODES, _SETTINGS)]
        return all(offset and 0 < number("I", table + offset) < len(data) for offset in offsets)
    except struct.error:
        return False
