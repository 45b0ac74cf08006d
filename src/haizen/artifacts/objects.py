"""Lists, reads and writes files by address, whether they are local or in a bucket."""

import errno
import fnmatch
import glob
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from haizen.artifacts.remote import buckets
from haizen.artifacts.remote.buckets import Changed, Missing
from haizen.core.errors import BadInput, SetupError, TooLarge
from haizen.core.settings import MB
from haizen.host.files import new_file

_WILDCARD = re.compile(r"[*?\[]")
_LITTER = ("Thumbs.db", "desktop.ini", "__MACOSX", "_SUCCESS")


class Entry(NamedTuple):
    address: str
    name: str  # The path relative to the requested folder, or to the folder where a pattern starts.
    size: int
    mark: int | str  # The mtime or the etag, which changes with the file.


def is_remote(address: str) -> bool:
    return address.startswith(buckets.SCHEMES)


def anchored(given: str) -> str:
    """Makes a local path absolute. A trailing slash is kept, since it means a folder."""
    if "://" in given or given in ("", "-"):
        return given
    return os.path.join(Path.cwd(), os.path.expanduser(given))  # noqa: PTH111, PTH118


def find_entries(given: str) -> list[Entry]:
    """Lists a file, a folder's whole tree or a pattern's matches, sorted and without hidden files."""
    if (scheme := re.match(r"[a-z][a-z0-9+]*://", given)) and not is_remote(given):
        raise Missing(f"{scheme[0]} is not supported here; use a path, s3:// or gs://")
    is_pattern = bool(_WILDCARD.search(given)) and not os.path.lexists(given)
    root = _WILDCARD.split(given)[0].rpartition("/")[0] if is_pattern else given
    found = _in_a_bucket(root) if is_remote(given) else _on_the_disk(given, root, is_pattern)
    entries = [
        each
        for each in found
        if each.address == given or not any(p[0] == "." or p in _LITTER for p in each.name.split("/"))
    ]
    if is_pattern and is_remote(given):
        pattern = given[len(root) + 1 :].split("/")
        entries = [each for each in entries if _matches(each.name.split("/"), pattern)]
    if not entries:
        problem = (
            "matches no file" if is_pattern else "has no file" if Path(given).is_dir() else "does not exist"
        )
        raise Missing(f"{given} {problem}")
    entries.sort()
    return entries


def _matches(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    if not parts or not pattern:
        return not parts and set(pattern) <= {"**"}
    if pattern[0] == "**":
        return _matches(parts, pattern[1:]) or _matches(parts[1:], pattern)
    return fnmatch.fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])


def _in_a_bucket(root: str) -> Iterator[Entry]:
    for name, each in buckets.live_listing(root, limit=None).items():
        yield Entry(
            buckets.address_of(each.key, root), name or each.key.rpartition("/")[2], each.size, each.etag
        )


def _walk(top: str) -> Iterator[str]:
    def refuse(error: OSError) -> None:
        raise SetupError(f"{error.filename}: {error.strerror}")

    seen = set()  # Symlinks are followed, and may form a cycle.
    for folder, folders, names in os.walk(top, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(each for each in folders if each[0] != ".")
        yield from (f"{folder.rstrip('/')}/{name}" for name in names)


def _on_the_disk(given: str, root: str, is_pattern: bool) -> Iterator[Entry]:
    paths: Iterator[str]
    if is_pattern:
        paths = glob.iglob(given, recursive=True)  # noqa: PTH207 (the user's spelling is kept)
    elif Path(given).is_dir():
        paths = _walk(given)
    else:
        paths, root = iter([given] * os.path.lexists(given)), str(Path(given).parent)
    for path in paths:
        name = os.path.relpath(path, root or ("/" if given[0] == "/" else "."))
        if Path(path).is_file():
            status = Path(path).stat()
            yield Entry(path, name, status.st_size, status.st_mtime_ns)
        elif not Path(path).exists():  # A broken link is listed, so that it is reported as a bad record.
            yield Entry(path, name, 0, 0)


def check_unchanged(entry: Entry) -> None:
    """Raises Changed unless the file is as it was listed. Call it after reading the file."""
    if is_remote(entry.address):
        stored = buckets.service_of(entry.address).head(entry.address)
        is_the_same = stored is not None and stored.etag == entry.mark
    else:
        try:
            is_the_same = is_as_listed(Path(entry.address).stat(), entry)
        except FileNotFoundError:
            is_the_same = False
    if not is_the_same:
        raise Changed(entry.address)


def is_as_listed(status: os.stat_result, entry: Entry) -> bool:
    return (status.st_size, status.st_mtime_ns) == (entry.size, entry.mark)


def read_entry(entry: Entry, limit: int) -> bytes:
    """Raises BadInput for a fault of this one file, and SetupError if the store fails or it changed."""
    if entry.size > limit:
        raise TooLarge(f"the file has {entry.size:,} bytes, which is over the limit of {limit / MB:g} MB")
    if is_remote(entry.address):
        return buckets.service_of(entry.address).read(entry.address, str(entry.mark))
    try:
        data = Path(entry.address).read_bytes()
    except OSError as error:
        is_a_broken_link = (entry.size, entry.mark) == (0, 0)
        if is_a_broken_link or error.errno == errno.EACCES:
            raise BadInput(f"cannot read the file: {error.strerror}") from None
        raise SetupError(f"cannot read {entry.address}: {error.strerror}") from None
    check_unchanged(entry)
    return data


def local_copy(entry: Entry) -> Entry:
    """Returns an entry for the same bytes on this machine, downloading them if needed."""
    if not is_remote(entry.address):
        return entry
    files = buckets.bucket_files(entry.address, refresh=False)
    listed = buckets.Stored(buckets.split(entry.address)[1], str(entry.mark), entry.size)
    if files.root.stem != buckets.digest_of({"": listed}):
        check_unchanged(entry)  # If the store was unreachable, this raises that error instead.
        raise Changed(entry.address)
    path = files.path(files.names[0])
    return Entry(str(path), entry.name, entry.size, path.stat().st_mtime_ns)


def exists(address: str) -> bool:
    """Whether the address holds anything. An empty folder or an empty local file does not count."""
    if is_remote(address):
        return bool(buckets.live_listing(address, limit=None))
    path = Path(address)
    return any(path.iterdir()) if path.is_dir() else path.exists() and path.stat().st_size > 0


def upload(path: Path, address: str) -> None:
    if is_remote(address):
        buckets.service_of(address).upload(path, address)
        return
    Path(address).parent.mkdir(parents=True, exist_ok=True)
    with new_file(Path(address)) as partial:
        shutil.copyfile(path, partial)
