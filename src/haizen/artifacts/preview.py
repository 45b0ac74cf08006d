"""A source's files, of which only the small ones that describe it may be fetched."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from haizen.artifacts.files import ModelFiles
from haizen.artifacts.locate import locate, url_file
from haizen.artifacts.remote import buckets
from haizen.artifacts.remote.download import size_of

_DESCRIPTIONS = (".json", ".txt", ".yaml", ".yml", ".py", ".model")
_MODELS_AS_TEXT = ("model.json", "model.txt")  # These are XGBoost's and LightGBM's trees.


class NotFetched(Exception):
    """A file was asked for that may hold weights, and that is not on this machine."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.name = name


def preview(source: str, refresh: bool, scratch: Path) -> ModelFiles:
    """Works like `locate`, but `path` raises NotFetched for weights. `scratch` holds a bucket's configs."""
    if source.startswith(("https://", "http://")):
        files = url_file(source, refresh)
        if not (files.root / (name := files.names[0])).exists() and not _describes(name):
            size = size_of(source.partition("#")[0])
            files = dataclasses.replace(files, sizes={} if size is None else {name: size})
    elif source.startswith(buckets.SCHEMES):
        files = _in_a_bucket(source, scratch)
    else:
        files = locate(source, refresh)

    def fetch(name: str) -> None:
        if (files.root / name).exists() and not refresh:
            return
        if _describes(name):
            files.fetch(name)
        elif not (files.root / name).exists():
            raise NotFetched(name)

    return dataclasses.replace(files, fetch=fetch)


def bytes_to_fetch(files: ModelFiles, names: Iterable[str]) -> int | None:
    """Returns the size of those files that are not on this machine, or None if that is not known."""
    sizes = [files.sizes.get(name) for name in set(names) if not (files.root / name).exists()]
    return None if None in sizes else sum(filter(None, sizes))


def _describes(name: str) -> bool:
    return name.lower().endswith(_DESCRIPTIONS) and PurePosixPath(name).name not in _MODELS_AS_TEXT


def _in_a_bucket(source: str, scratch: Path) -> ModelFiles:
    listed = buckets.listing(source)
    if not listed or any(copy.stem == buckets.digest_of(listed) for copy in buckets.cached_copies(source)):
        return buckets.bucket_files(source, refresh=False)  # It has nothing to download.
    objects = {name or buckets.file_name(stored): stored for name, stored in listed.items()}

    def fetch(name: str) -> None:
        (scratch / name).parent.mkdir(parents=True, exist_ok=True)
        buckets.service_of(source).download(buckets.address_of(objects[name].key, source), scratch / name)

    sizes = {name: stored.size for name, stored in objects.items()}
    return ModelFiles(source, scratch, tuple(sorted(objects)), "" not in listed, fetch, sizes=sizes)
