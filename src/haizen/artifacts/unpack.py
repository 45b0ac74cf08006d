"""Unpack a zip or tar archive that anyone may have written."""

import gzip
import lzma
import os
import stat
import tarfile
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Literal

from haizen.core.errors import SetupError, one_line
from haizen.core.settings import MAX_BUNDLE_BYTES, MB
from haizen.serialization import zips

_SETTING = "HAIZEN_MAX_UNPACKED_MB"
# Weights hardly compress, so only a decompression bomb grows by this factor.
_MAX_GROWTH = 100
_ALWAYS_ALLOWED_BYTES = 1000 * MB
_MAX_MEMBERS = 200_000
_MAX_LINK_BYTES = 4096
_MAX_DEPTH = 100  # Much of Python's library walks folders recursively, and would overflow the stack.
_MAX_HEADER_BYTES = 1 * MB
_CORRUPTION = (*zips.CORRUPTION, tarfile.TarError, gzip.BadGzipFile, lzma.LZMAError)


@dataclass(frozen=True)
class _Member:
    name: str
    kind: Literal["folder", "file", "link", "hard link", "device"]
    mode: int = 0
    size: int = 0
    content: IO[bytes] | None = None
    target: str = ""


class _TarInfo(tarfile.TarInfo):
    def _proc_member(self, archive: tarfile.TarFile) -> tarfile.TarInfo:
        """Limits a header's size, since tarfile would read a long name or attributes of any length."""
        if not self.isreg() and self.size > _MAX_HEADER_BYTES:
            raise tarfile.TarError(f"a member's header is over the limit of {_MAX_HEADER_BYTES // MB} MB")
        return super()._proc_member(archive)  # type: ignore[misc,no-any-return]


def unpack(archive: Path, folder: Path, origin: str) -> None:
    """Unpacks into the new `folder`. Nothing is written outside it, and no link may point outside it."""
    limit, written = _limit_for(archive), 0
    folder.mkdir(parents=True)
    root, links = folder.resolve(), []
    try:
        for count, member in enumerate(_members(archive, origin, limit), 1):
            path = _place(root, member.name, origin)
            written += member.size
            _check_totals(count, written, limit, origin)
            if member.kind == "device":
                raise SetupError(f"{origin} holds {member.name!r}, which is a device or a pipe")
            if member.kind == "link":
                links.append((path, member))
            else:
                _write(root, path, member, origin)
        _make_links(root, links, origin)
    except _CORRUPTION as error:
        raise SetupError(f"{origin} is corrupt: {one_line(error)}") from error
    except OSError as error:
        raise SetupError(f"{origin} cannot be unpacked: {error.strerror or one_line(error)}") from error


def inside_wrappers(folder: Path) -> Path:
    """Descends through lone top-level folders, since people pack a folder as often as its contents."""
    entries = [each for each in folder.iterdir() if each.name != "__MACOSX" and each.name[0] != "."]
    is_wrapper = len(entries) == 1 and entries[0].is_dir() and entries[0].name != "code"
    return inside_wrappers(entries[0]) if is_wrapper and not entries[0].is_symlink() else folder


def _limit_for(archive: Path) -> float:
    if given := os.environ.get(_SETTING):
        if not given.isdecimal():
            raise SetupError(f"{_SETTING} must be a whole number; got {given!r}")
        return int(given) * MB
    return min(max(_ALWAYS_ALLOWED_BYTES, _MAX_GROWTH * archive.stat().st_size), MAX_BUNDLE_BYTES)


def _check_totals(count: int, size: int, limit: float, origin: str) -> None:
    if size > limit:
        raise SetupError(f"{origin} unpacks to more than {limit / MB:,.0f} MB ({_SETTING})")
    if count > _MAX_MEMBERS:
        raise SetupError(f"{origin} has more than {_MAX_MEMBERS:,} members")


def _members(archive: Path, origin: str, limit: float) -> Iterator[_Member]:
    with archive.open("rb") as file:
        start = file.read(262)
    if start.startswith(b"PK"):
        return _zip_members(archive, origin, limit)
    if start.startswith(b"\x1f\x8b") or start.endswith(b"ustar"):
        return _tar_members(archive)
    raise SetupError(f"{origin} is {'corrupt, or not a zip or tar.gz archive' if start else 'empty'}")


def _zip_members(archive: Path, origin: str, limit: float) -> Iterator[_Member]:
    with zipfile.ZipFile(archive) as opened:
        listed = opened.infolist()  # A zip lists its sizes, so it can be refused before any write.
        _check_totals(len(listed), sum(info.file_size for info in listed), limit, origin)
        for info in listed:
            name, mode = info.filename.replace("\\", "/"), info.external_attr >> 16
            # zipfile reads no more than the member's declared size.
            with zips.open_member(opened, info, is_trusted=True) as content:
                if stat.S_ISLNK(mode):
                    yield _Member(name, "link", target=os.fsdecode(content.read(_MAX_LINK_BYTES)))
                else:
                    yield _Member(
                        name, "folder" if name.endswith("/") else "file", mode, info.file_size, content
                    )


def _tar_members(archive: Path) -> Iterator[_Member]:
    with tarfile.open(archive, tarinfo=_TarInfo) as opened:
        for info in opened:
            if info.isreg():
                yield _Member(info.name, "file", info.mode, info.size, opened.extractfile(info))
            elif info.issym() or info.islnk():
                yield _Member(info.name, "link" if info.issym() else "hard link", target=info.linkname)
            else:
                yield _Member(info.name, "folder" if info.isdir() else "device")
        # This read checks gzip's checksum, which follows the padding where tarfile stops.
        opened.fileobj.read(MB)


def _place(root: Path, name: str, origin: str) -> Path:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts:
        raise SetupError(f"{origin} names {name!r}, which is outside the archive's folder")
    if len(path.parts) > _MAX_DEPTH:
        raise SetupError(f"{origin} has folders more than {_MAX_DEPTH} deep")
    return root / path


def _write(root: Path, path: Path, member: _Member, origin: str) -> None:
    (path if member.kind == "folder" else path.parent).mkdir(parents=True, exist_ok=True)
    if member.kind == "hard link":
        path.hardlink_to(_place(root, member.target, origin))
    elif member.kind == "file" and member.content:
        with path.open("wb") as file:
            while chunk := member.content.read(1 << 20):
                file.write(chunk)
        if member.mode & stat.S_IXUSR:
            path.chmod(0o755)


def _make_links(root: Path, links: list[tuple[Path, _Member]], origin: str) -> None:
    """Creates the symlinks. They come last, so that no file is written through one."""

    def check(path: Path, member: _Member) -> None:
        if not Path(os.path.realpath(path)).is_relative_to(root):
            raise SetupError(
                f"{origin} holds {member.name!r}, a link to {member.target!r}, "
                "which is outside the archive's folder"
            )

    for path, member in links:
        check(path.parent, member)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(member.target)
    for path, member in links:  # A later link can change where an earlier one leads.
        check(path, member)
