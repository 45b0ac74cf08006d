"""A model's files as one tar file, to carry to another machine."""

import hashlib
import tarfile
from collections.abc import Iterable, Iterator
from io import BufferedRandom
from pathlib import Path

from haizen.artifacts.changes import files_under
from haizen.artifacts.snapshots.guard import changed_error, changed_links, check_snapshot, is_newer
from haizen.artifacts.snapshots.manifest import MANIFEST, Manifest, read_manifest
from haizen.artifacts.snapshots.take import within_limits


def pack(members: Iterable[tuple[str, Path]], file: BufferedRandom) -> str:
    """Writes a tar of `members`, which pair names with paths. A folder's contents are not added.

    Returns the SHA-256, which is the same for the same files on any machine. `file` is left at its start.
    """
    with tarfile.open(fileobj=file, mode="w", dereference=True) as archive:
        for name, path in members:
            archive.add(path, name, recursive=False, filter=_plain)
    file.seek(0)
    digest = hashlib.file_digest(file, "sha256").hexdigest()
    file.seek(0)
    return digest


def pack_snapshot(snapshot: Path, file: BufferedRandom) -> str:
    """Packs a snapshot as `pack` does. Linked originals are included, so the archive is self-contained."""
    manifests: dict[Path, Manifest] = {}  # A pipeline's steps have snapshots within its own.
    paths = _contents(snapshot, set(), manifests)
    is_light = read_manifest(snapshot).is_light
    members = within_limits(paths, "the model's folder") if is_light else list(paths)
    digest = pack(((path.relative_to(snapshot).as_posix(), path) for path in members), file)
    for folder, manifest in manifests.items():  # A file may have changed while it was packed.
        _check_links(folder, manifest)
        linked = tuple(f"{folder / name}/" for name in manifest.folders)
        for path in members:
            if str(path).startswith(linked) and is_newer(path, manifest):
                raise changed_error(path.resolve())
    return digest


def _contents(folder: Path, linked: set[Path], manifests: dict[Path, Manifest]) -> Iterator[Path]:
    """Yields the paths to pack. A link that no manifest names, as to a virtual environment, is skipped."""
    yield folder
    if (folder / MANIFEST).exists():
        manifest = manifests[folder] = read_manifest(folder)
        linked = linked | {folder / name for name in (*manifest.files, *manifest.folders)}
        _check_links(folder, manifest)
    for path in sorted(folder.iterdir()):
        if path.name in (MANIFEST, "__pycache__") or (path.is_symlink() and path not in linked):
            continue
        if not path.is_dir():
            yield from [path] * path.is_file()
        else:
            yield from files_under(path) if path.is_symlink() else _contents(path, linked, manifests)


def _check_links(folder: Path, manifest: Manifest) -> None:
    for original in changed_links(manifest).values():
        raise changed_error(original)
    check_snapshot(folder)


def _plain(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.mode = 0o755 if member.mode & 0o100 else 0o644
    member.mtime = member.uid = member.gid = 0
    member.uname = member.gname = ""
    return member
