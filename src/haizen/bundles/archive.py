"""A bundle as one file: an uncompressed zip of its folder."""

import shutil
import zipfile
import zlib
from pathlib import Path

import msgspec

from haizen.bundles.manifest import MANIFEST_FILE, Manifest, checksums, is_intact, parse_manifest
from haizen.core.errors import SetupError, one_line
from haizen.core.settings import MAX_BUNDLE_BYTES, MB
from haizen.host.files import cache_folder, lock_for, new_file, new_folder, sha256_of

_MAX_MANIFEST_BYTES = 50 * MB


def write_archive(folder: Path, manifest: Manifest, destination: Path) -> None:
    with new_file(destination) as partial, zipfile.ZipFile(partial, "w", strict_timestamps=False) as archive:
        archive.writestr(MANIFEST_FILE, msgspec.json.format(msgspec.json.encode(manifest)))
        for name in manifest.files:
            archive.write(folder / name, name)


def unpack_archive(path: Path, origin: str) -> Path:
    """The folder in the cache that holds the bundle's files, each checked against the manifest."""
    folder = cache_folder("bundles") / sha256_of(path)[:24]
    with lock_for(folder):
        if not is_intact(folder):
            try:
                with zipfile.ZipFile(path) as archive, new_folder(folder) as partial:
                    _extract(archive, partial, origin)
            except (zipfile.BadZipFile, zlib.error, KeyError, EOFError, RuntimeError) as error:
                raise SetupError(f"{origin} is corrupt or not a haizen bundle: {one_line(error)}") from error
    return folder


def _extract(archive: zipfile.ZipFile, folder: Path, origin: str) -> None:
    if sum(member.file_size for member in archive.infolist()) > MAX_BUNDLE_BYTES:
        raise SetupError(f"{origin} unpacks to more than {MAX_BUNDLE_BYTES // MB:,} MB")
    with archive.open(MANIFEST_FILE) as member:
        manifest = parse_manifest(member.read(_MAX_MANIFEST_BYTES), origin)
    # Only what the manifest lists is written, and only as plain files.
    for name in (MANIFEST_FILE, *manifest.files):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with archive.open(name) as member, (folder / name).open("wb") as file:
            shutil.copyfileobj(member, file, 1 << 20)
    found = checksums(folder)
    for name, expected in manifest.files.items():
        if found.get(name) != expected:
            raise SetupError(f"{origin} is corrupt: {name} does not match its checksum")
