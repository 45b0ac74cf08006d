"""Resolves a source, as users write it, to its files."""

import re
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote, urlsplit

from haizen.artifacts.files import ModelFiles
from haizen.artifacts.remote.buckets import SCHEMES, bucket_files
from haizen.artifacts.remote.download import download
from haizen.artifacts.remote.hub import hub_files
from haizen.core.errors import SetupError
from haizen.core.redaction import USER_AND_PASSWORD, without_secrets
from haizen.host.files import cache_folder, cache_key
from haizen.host.http import is_loopback


def locate(source: str, refresh: bool = False) -> ModelFiles:
    """Finds or downloads a source's files. Unless `refresh` is set, a URL or a hub model that was downloaded
    before is used without the network. A bucket is always checked for changes.
    """
    if source.startswith("hf:"):
        return hub_files(source, refresh)
    if source.startswith(("https://", "http://")):
        files = url_file(source, refresh)
        files.fetch(files.names[0])
        return replace(files, fetch=lambda name: None)
    if source.startswith(SCHEMES):
        return bucket_files(source, refresh)
    if scheme := re.match(r"[a-z][a-z0-9+]*://", source):
        raise SetupError(
            f"{scheme[0]} sources are not supported; use a path, hf:owner/name, https://, s3:// or gs://"
        )
    return _local_files(source)


def _local_files(source: str) -> ModelFiles:
    path = Path(source).expanduser().absolute()
    if path.is_file():
        return ModelFiles(source, path.parent, (path.name,), is_folder=False)
    if not path.is_dir():
        hub_like = re.fullmatch(r"[\w-]+/[\w.-]+", source) and not path.parent.exists()
        hint = f"; for a model on Hugging Face, write hf:{source}" if hub_like else ""
        raise SetupError(f"{source}: no such file or folder{hint}")
    found = (
        file.relative_to(path) for pattern in ("*", "*/*") for file in path.glob(pattern) if file.is_file()
    )
    names = sorted(name.as_posix() for name in found if not any(part[0] == "." for part in name.parts))
    return ModelFiles(source, path, tuple(names), is_folder=True)


def url_file(source: str, refresh: bool) -> ModelFiles:
    """Checks a URL and finds its place in the cache, but downloads nothing yet."""
    shown = without_secrets(source)
    if USER_AND_PASSWORD.search(source) or urlsplit(source).username:
        raise SetupError(f"{shown}: a user name or password in a URL is not supported")
    url, _, fragment = source.partition("#")
    pinned = re.fullmatch(r"sha256=([0-9a-fA-F]{64})", fragment)
    if fragment and not pinned:
        raise SetupError(f"{shown}: what follows # must be sha256= and 64 hexadecimal digits")
    parts = urlsplit(url)
    if parts.scheme == "http" and not is_loopback(parts.hostname) and not pinned:
        raise SetupError(
            f"{shown}: plain http can be altered on the way; use https://, or add #sha256=DIGEST"
        )
    name = re.sub(r"[^\w.-]", "_", unquote(parts.path).rpartition("/")[2]).lstrip(".")[-100:] or "model"
    path = cache_folder("downloads") / cache_key(source) / name
    sha256 = pinned[1].lower() if pinned else None
    return ModelFiles(
        shown, path.parent, (name,), False, lambda _: download(url, path, sha256=sha256, refresh=refresh)
    )
