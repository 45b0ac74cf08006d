"""Zip files that anyone may have written."""

import zipfile
import zlib
from pathlib import Path
from typing import IO

# What zipfile raises for a damaged file. A password or an unknown version is a RuntimeError.
CORRUPTION = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OverflowError)


def names_in(path: Path) -> list[str] | None:
    """Returns a zip's member names, or None if the file is damaged or is not a zip."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.namelist()
    except CORRUPTION:
        return None


def open_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo, is_trusted: bool = False) -> IO[bytes]:
    """Opens a member. Always give `read` a size, or zipfile inflates more than the header declares.

    zipfile does that regardless for bzip2 and LZMA, where a kilobyte can hide a gigabyte. Those methods are
    therefore allowed only in an archive that is already trusted to hold code.
    """
    if not is_trusted and member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise zipfile.BadZipFile(
            f"{member.filename[:100]!r} is neither stored nor deflated; zip it again in the usual way"
        )
    if member.header_offset < 0:
        raise zipfile.BadZipFile(f"{member.filename[:100]!r} starts before the file does")
    return archive.open(member)


def read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    """Reads a whole member. The caller must check its `file_size` first."""
    with open_member(archive, member) as file:
        return file.read(member.file_size + 1)
