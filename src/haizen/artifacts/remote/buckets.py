"""What S3 and Google Cloud Storage have in common: objects by address, and a cached copy of a source."""

import contextlib
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Protocol

import msgspec

from haizen.artifacts.files import ModelFiles
from haizen.core.errors import SetupError
from haizen.core.registry import Registry
from haizen.core.settings import MB
from haizen.host.files import cache_folder, cache_key, lock_for, new_file, new_folder
from haizen.host.log import log
from haizen.host.progress import Progress, report

SCHEMES = ("s3://", "gs://")
_MAX_OBJECTS = 100_000


@dataclass(frozen=True)
class Stored:
    key: str
    etag: str
    size: int


class Unreachable(SetupError):
    """The store could not be reached, and trying again later may work."""


class Missing(SetupError):
    """There is no such file or object. This is not raised when a store denies access."""


class Changed(SetupError):
    def __init__(self, address: str) -> None:
        super().__init__(f"{address} changed while the job was reading it; --overwrite starts afresh")


def may_pass(status: object) -> bool:
    """Whether an HTTP status means a temporary failure of the service, so that a retry may work."""
    return isinstance(status, int) and (status in (408, 429) or status >= 500)


class Service(Protocol):
    """The functions of a storage service's module. Each takes an address, and raises only SetupError."""

    def settings(self) -> list[str | None]:
        """Returns the settings that decide where an address leads, for use in cache keys."""
        ...

    def head(self, address: str) -> Stored | None: ...

    def under(self, prefix: str) -> Iterator[Stored]: ...

    def read(self, address: str, etag: str = "") -> bytes:
        """Given the etag of a `Stored`, it raises Changed if the object is no longer that one."""
        ...

    def download(self, address: str, path: Path) -> None: ...

    def upload(self, path: Path, address: str) -> None: ...

    def delete(self, address: str) -> None: ...


SERVICES = Registry[Service]("bucket_services")


def service_of(address: str) -> Service:
    return SERVICES[address.partition("://")[0]]


def split(address: str) -> tuple[str, str]:
    """Returns an address's bucket and key."""
    bucket, _, key = address.partition("://")[2].partition("/")
    return bucket, key


def address_of(key: str, beside: str) -> str:
    return f"{beside.partition('://')[0]}://{split(beside)[0]}/{key}"


def live_listing(source: str, limit: int | None = _MAX_OBJECTS) -> dict[str, Stored]:
    """The objects under a prefix, by relative name. For an object itself, just that, under the name ""."""
    service, key = service_of(source), split(source)[1]
    if key and not key.endswith("/") and (head := service.head(source)):
        return {"": head}
    prefix = f"{key.rstrip('/')}/" if key else ""
    found: dict[str, Stored] = {}
    for each in service.under(address_of(prefix, source)):
        name = PurePosixPath(each.key.removeprefix(prefix))
        if name.is_absolute() or ".." in name.parts:
            raise SetupError(f"{source} holds {each.key!r}, which would lie outside its folder")
        if not each.key.endswith(("/", "_$folder$")):
            found[str(name)] = each
        if limit and len(found) > limit:
            raise SetupError(f"{source} holds more than {limit:,} objects")
    return found


def listing(source: str) -> dict[str, Stored]:
    """Lists a model's objects. If the bucket is unreachable, it returns the last saved listing."""
    path = _home_of(source).with_suffix(".json")
    try:
        found = live_listing(source)
    except Unreachable:
        with contextlib.suppress(OSError, msgspec.DecodeError):
            return msgspec.json.decode(path.read_bytes(), type=dict[str, Stored])
        raise
    with contextlib.suppress(OSError), lock_for(path):  # A full disk must not hide a new version.
        data = msgspec.json.encode(found)
        if not path.exists() or path.read_bytes() != data:
            with new_file(path) as partial:
                partial.write_bytes(data)
    return found


def digest_of(objects: dict[str, Stored]) -> str:
    """Returns a digest of a listing, which is also the stem of its cached download's name."""
    return cache_key(sorted(objects.items()))


def _home_of(source: str) -> Path:
    return cache_folder("downloads") / cache_key(source, service_of(source).settings())


def cached_copies(source: str) -> list[Path]:
    """Returns the source's cached downloads, with the newest last."""
    copies = (each for each in _home_of(source).glob("*") if each.suffix in (".file", ".folder"))
    return sorted(copies, key=lambda each: each.stat().st_mtime)


def bucket_files(source: str, refresh: bool) -> ModelFiles:
    """Downloads a source if it has changed. Keys get overwritten, so the bucket is checked every time."""
    home = _home_of(source)
    with lock_for(home):
        copies = cached_copies(source)
        try:
            folder = _fetch(source, home, refresh)
        except Unreachable as error:
            if refresh or not copies:
                raise
            log.warning(f"{error}; using the copy that was downloaded before")
            folder = copies[-1]
        for old in set(copies) - {folder}:
            shutil.rmtree(old, ignore_errors=True)
    names = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    return ModelFiles(source, folder, tuple(names), is_folder=folder.suffix == ".folder")


def file_name(stored: Stored) -> str:
    """Returns the name under which a source that is one object is kept."""
    return PurePosixPath(stored.key).name.lstrip(".") or "model"


def _fetch(source: str, home: Path, refresh: bool) -> Path:
    if not (objects := live_listing(source)):
        raise Missing(f"{source}: no such object, and none under that prefix")
    folder = home / f"{digest_of(objects)}.{'file' if '' in objects else 'folder'}"
    if folder.exists() and not refresh:
        return folder
    home.mkdir(exist_ok=True)
    done, total = 0, sum(each.size for each in objects.values())
    log.info(f"downloading {source}: {total / MB:,.0f} MB")
    report(Progress("downloading", source, done, total))
    with new_folder(folder) as partial:
        for name, stored in objects.items():
            path = partial / (name or file_name(stored))
            path.parent.mkdir(parents=True, exist_ok=True)
            service_of(source).download(address_of(stored.key, source), path)
            report(Progress("downloading", source, done := done + stored.size, total))
        if live_listing(source) != objects:
            raise SetupError(f"{source} changed during the download; try again")
    return folder
