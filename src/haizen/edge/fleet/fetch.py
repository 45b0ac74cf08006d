"""Bring a release's files to a device. It runs in a process that exits, and can be ended at any point."""

import shutil
from pathlib import Path

from msgspec import Struct

from haizen.core.errors import SetupError
from haizen.core.settings import MB
from haizen.edge.fleet.release import File
from haizen.host.files import sha256_of, sync_tree
from haizen.sources.download import DownloadFailed, download
from haizen.sources.unpack import unpack


class Errand(Struct):
    files: tuple[File, ...]
    folder: str


def fetch(errand: Errand) -> str:
    """Returns what stands in the way for now, if anything. What no waiting would mend is raised."""
    try:
        for file in errand.files:
            _fetch(file, Path(errand.folder) / file.place)
    except DownloadFailed as error:
        return str(error)
    return ""


def _fetch(file: File, path: Path) -> None:
    if path.is_dir() or (path.exists() and sha256_of(path) == file.sha256):
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    if (free := shutil.disk_usage(path.parent).free) < file.size:
        raise SetupError(
            f"{file.name} has {file.size / MB:,.0f} MB, and the disk has {free / MB:,.0f} MB free"
        )
    arrived = path.with_name(".download")
    try:
        download(file.url, arrived, sha256=file.sha256, limit=file.size)
    except DownloadFailed:
        raise
    except SetupError:  # A loss of power can spoil the part that was resumed.
        try:
            download(file.url, arrived, sha256=file.sha256, limit=file.size)
        except DownloadFailed:
            raise
        except SetupError as error:
            raise SetupError(f"{file.name} does not match its checksum: {error}") from None
    if file.is_folder:
        shutil.rmtree(unpacked := path.with_name(".unpacked"), ignore_errors=True)
        unpack(arrived, unpacked, file.name)
        sync_tree(unpacked)
        unpacked.rename(path)
        arrived.unlink()
    else:
        arrived.rename(path)
    sync_tree(path.parent)
