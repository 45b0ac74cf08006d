"""A model's files as one tar file, to carry to another machine."""

import hashlib
import tarfile
from collections.abc import Mapping
from io import BufferedRandom
from pathlib import Path

from haizen.artifacts.unpack import unpack
from haizen.core.errors import SetupError
from haizen.host.files import sha256_of


def pack(members: Mapping[str, Path], file: BufferedRandom) -> str:
    """Returns its SHA-256, which is the same for the same files. `file` is left at its start."""
    with tarfile.open(fileobj=file, mode="w", dereference=True) as archive:
        for name, path in members.items():
            archive.add(path, name, filter=_timeless)
    file.seek(0)
    digest = hashlib.file_digest(file, "sha256").hexdigest()
    file.seek(0)
    return digest


def _timeless(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.mtime = member.uid = member.gid = 0
    member.uname = member.gname = ""
    return member


def unpack_if_intact(archive: Path, digest: str, folder: Path, origin: str) -> None:
    """`digest` may be only the start of what `pack` returned."""
    if not sha256_of(archive).startswith(digest):
        raise SetupError(f"{origin} is corrupt: its checksum differs")
    unpack(archive, folder, origin)
