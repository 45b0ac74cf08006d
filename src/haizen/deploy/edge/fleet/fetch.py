"""Downloads a release's files to a device. It runs in a child process that may be killed at any point."""

import json
import shutil
from pathlib import Path

from msgspec import Struct

from haizen.artifacts.remote.download import DownloadFailed, download
from haizen.artifacts.unpack import unpack
from haizen.core.errors import SetupError
from haizen.core.settings import MB
from haizen.deploy.edge.fleet.release import File
from haizen.host.files import sha256_of, sync_tree


class FetchOrder(Struct):
    files: tuple[File, ...]
    folder: str


def fetch(fetch_order: FetchOrder) -> str:
    """Returns a temporary failure as text, or "" on success. It raises what a retry would not fix."""
    try:
        for file in fetch_order.files:
            _fetch(file, Path(fetch_order.folder) / file.place)
    except DownloadFailed as error:
        return str(error)
    return ""


def _fetch(file: File, path: Path) -> None:
    listing = path.with_name(f".{path.name}.checksums")
    if _is_whole(path, listing) if file.is_folder else path.exists() and sha256_of(path) == file.sha256:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    arrived = path.with_name(".download")
    held = sum(each.stat().st_size for each in path.parent.glob(".*download*"))
    needed = file.size * (2 if file.is_folder else 1) - held
    if (free := shutil.disk_usage(path.parent).free) < needed:
        raise SetupError(
            f"{file.name} needs {needed / MB:,.0f} MB, and the disk has {free / MB:,.0f} MB free"
        )
    _download(file, arrived)
    if file.is_folder:
        shutil.rmtree(unpacked := path.with_name(".unpacked"), ignore_errors=True)
        unpack(arrived, unpacked, file.name)
        found = {
            str(each.relative_to(unpacked)): sha256_of(each) for each in unpacked.rglob("*") if each.is_file()
        }
        listing.write_text(json.dumps(found))
        sync_tree(unpacked)
        shutil.rmtree(path, ignore_errors=True)
        unpacked.rename(path)
        arrived.unlink()
    else:
        arrived.replace(path)
    sync_tree(path.parent)


def _is_whole(folder: Path, listing: Path) -> bool:
    """Whether every listed file is intact. Other files are ignored, since user code may add its own."""
    try:
        expected = json.loads(listing.read_bytes())
        return folder.is_dir() and all(sha256_of(folder / name) == each for name, each in expected.items())
    except (OSError, ValueError):
        return False


def _download(file: File, destination: Path, may_repeat: bool = True) -> None:
    try:
        download(file.url, destination, sha256=file.sha256, limit=file.size)
    except DownloadFailed:
        raise
    except SetupError as error:
        if not may_repeat:
            raise SetupError(f"{file.name} does not match its checksum: {error}") from None
        # A power loss can corrupt a partial download, so it is tried once more from the start.
        _download(file, destination, may_repeat=False)
