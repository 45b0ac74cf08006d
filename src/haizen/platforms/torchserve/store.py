"""Find or fetch a model's archive for `haizen torchserve`. It runs in a process that exits."""

import contextlib
import os
import re
import shutil
from pathlib import Path
from urllib.parse import unquote, urlsplit

from msgspec import Struct

from haizen.artifacts.remote.download import download
from haizen.core.errors import SetupError
from haizen.core.redaction import without_secrets
from haizen.platforms.torchserve.archive import Archive, open_archive
from haizen.platforms.torchserve.errors import Refusal
from haizen.platforms.torchserve.launch import packages_of

_URL = re.compile(r"(file|https?)://", re.IGNORECASE)


class Order(Struct, frozen=True):
    url: str
    store: str
    scratch: str  # A new folder for downloaded and unpacked files.
    allowed_urls: tuple[str, ...] | None
    installs_requirements: bool
    is_at_startup: bool  # Whether the operator named the model, rather than a client.


class Fetched(Struct, frozen=True):
    archive: Archive | None = None
    packages: str | None = None
    saved: str | None = None  # The copy that was put in the store.
    refusal: tuple[int, str, str, str] | None = None


def fetch(order: Order) -> Fetched:
    try:
        return _fetch(order)
    except Refusal as error:
        return Fetched(refusal=(error.status, error.kind, error.message, error.cause))


def shown(url: str) -> str:
    return without_secrets(url) if "://" in url else url


def find_or_download(order: Order) -> Path:
    is_url = bool(_URL.match(order.url))
    if ".." in unquote(order.url) and (is_url or not order.is_at_startup):
        raise Refusal(404, "ModelNotFound", f"Relative path is not allowed in url: {order.url}")
    return _download(order) if is_url else _find(order)


def _fetch(order: Order) -> Fetched:
    path, is_url, origin = find_or_download(order), bool(_URL.match(order.url)), shown(order.url)
    try:
        archive = open_archive(path, Path(order.scratch, "model"), origin)
    except SetupError as error:
        raise Refusal(400, "InvalidModel", str(error)) from None
    try:
        packages = packages_of(archive) if order.installs_requirements else None
    except SetupError as error:
        raise Refusal(400, "Model", "Custom pip package installation failed", str(error)) from None
    return Fetched(archive, packages, _save(path, Path(order.store)) if is_url and path.is_file() else None)


def _find(order: Order) -> Path:
    given = Path(order.url)
    in_store = Path(order.store, given.name)
    with contextlib.suppress(OSError, ValueError):
        if order.is_at_startup and "/" in order.url and given.exists():
            return given
        if given.name and in_store.is_file():
            return in_store
        if given.is_dir() and not (order.url == given.name and in_store.is_dir()):
            if not order.is_at_startup and not given.resolve().is_relative_to(Path(order.store).resolve()):
                _check_allowed(f"file://{given.resolve()}", order)
            return given
        if given.name and in_store.is_dir():
            return in_store
    raise Refusal(404, "ModelNotFound", f"Model not found at: {order.url}")


def _is_allowed(url: str, order: Order) -> bool:
    patterns = order.allowed_urls
    return patterns is None or any(re.fullmatch(pattern, url, re.IGNORECASE) for pattern in patterns)


def _check_allowed(url: str, order: Order) -> None:
    if not _is_allowed(url, order):
        raise Refusal(404, "ModelNotFound", f"Given URL {order.url} does not match any allowed URL(s)")


def _download(order: Order) -> Path:
    _check_allowed(order.url, order)
    try:
        parts = urlsplit(order.url)
        name = unquote(parts.path).rstrip("/").rpartition("/")[2]
        if name and Path(order.store, name).exists() and not order.is_at_startup:
            raise Refusal(500, "InternalServer", f"Model file already exists {name}")
        if parts.scheme == "file":
            path = Path(unquote(parts.path))
            if not (path.is_file() or path.is_dir()):
                raise SetupError(f"{path}: no such file")
            return path
        path = Path(order.scratch, "download", name or "model.mar")
        download(order.url, path, admits=lambda redirected: _is_allowed(redirected, order))
    except (SetupError, OSError, ValueError) as error:
        raise Refusal(
            400, "DownloadArchive", f"Failed to download archive from: {order.url}", str(error)
        ) from None
    return path


def _save(path: Path, store: Path) -> str | None:
    """Copies a download into the store, never over a file. Returns None if that fails, which is harmless."""
    partial = store / f".{os.getpid()}.partial"
    try:
        shutil.copyfile(path, partial)
        (store / path.name).hardlink_to(partial)
    except OSError:
        return None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
    return str(store / path.name)
