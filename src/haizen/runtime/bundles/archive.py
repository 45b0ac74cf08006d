"""A bundle as one file: an uncompressed zip of its folder."""

import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from haizen.core.errors import SetupError, one_line
from haizen.core.settings import MAX_BUNDLE_BYTES, MB
from haizen.host.files import cache_folder, lock_for, new_file, new_folder, sha256_of
from haizen.runtime.bundles.manifest import (
    CHECKS_FILE,
    MANIFEST_FILE,
    Manifest,
    checksums,
    is_intact,
    parse_manifest,
)
from haizen.runtime.bundles.samples import without_samples
from haizen.serialization.zips import CORRUPTION, open_member, read_member

_MAX_MANIFEST_BYTES = 50 * MB


def write_archive(
    folder: Path, manifest: Manifest, destination: Path, keep_samples: bool = False
) -> Manifest:
    """Writes the bundle in `folder` as one archive, and returns the manifest that went into it."""
    with (
        tempfile.TemporaryDirectory() as scratch,
        new_file(destination) as partial,
        zipfile.ZipFile(partial, "w", strict_timestamps=False) as archive,
    ):
        checks = Path(scratch, CHECKS_FILE)
        manifest = manifest if keep_samples else without_samples(folder, manifest, checks)
        # A bare ZipInfo has a fixed date, so a bundle written twice has the same digest and one cache entry.
        archive.writestr(zipfile.ZipInfo(MANIFEST_FILE), msgspec.json.format(msgspec.json.encode(manifest)))
        for name in manifest.files:
            if name == CHECKS_FILE and checks.exists():
                archive.writestr(zipfile.ZipInfo(name), checks.read_bytes())
            else:
                archive.write(folder / name, name)
    return manifest


def unpack_archive(path: Path, origin: str) -> Path:
    """The folder in the cache that holds the bundle's files, each checked against the manifest."""
    folder = cache_folder("bundles") / sha256_of(path)[:24]
    with lock_for(folder):
        if not is_intact(folder):
            with _opened(path, origin) as archive, new_folder(folder) as partial:
                _extract(archive, partial, origin)
    return folder


def manifest_in(path: Path, origin: str) -> Manifest:
    with _opened(path, origin) as archive:
        return _manifest_of(archive, origin)


@contextmanager
def _opened(path: Path, origin: str) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (*CORRUPTION, KeyError) as error:
        raise SetupError(f"{origin} is corrupt or not a haizen bundle: {one_line(error)}") from error


def _manifest_of(archive: zipfile.ZipFile, origin: str) -> Manifest:
    if (member := archive.getinfo(MANIFEST_FILE)).file_size > _MAX_MANIFEST_BYTES:
        raise SetupError(f"{origin} has a {MANIFEST_FILE} of more than {_MAX_MANIFEST_BYTES // MB} MB")
    return parse_manifest(read_member(archive, member), origin)


def _extract(archive: zipfile.ZipFile, folder: Path, origin: str) -> None:
    if sum(member.file_size for member in archive.infolist()) > MAX_BUNDLE_BYTES:
        raise SetupError(f"{origin} unpacks to more than {MAX_BUNDLE_BYTES // MB:,} MB")
    manifest = _manifest_of(archive, origin)
    # Only what the manifest lists is written, and only as plain files.
    for name in (MANIFEST_FILE, *manifest.files):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with open_member(archive, archive.getinfo(name)) as member, (folder / name).open("wb") as file:
            shutil.copyfileobj(member, file, 1 << 20)
    found = checksums(folder)
    for name, expected in manifest.files.items():
        if found.get(name) != expected:
            raise SetupError(f"{origin} is corrupt: {name} does not match its checksum")
