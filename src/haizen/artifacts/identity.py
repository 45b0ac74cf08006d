"""Tells models at the same address apart, by more than the code and weights that `changes` tracks."""

import contextlib
import os
from pathlib import Path

from haizen.artifacts.changes import LOGS, model_marks
from haizen.artifacts.kinds import is_fetched
from haizen.artifacts.locate import locate
from haizen.artifacts.relative import file_in
from haizen.artifacts.remote import buckets
from haizen.core.errors import SetupError
from haizen.core.model_spec import CompileOrder
from haizen.host.files import cache_key, sha256_of


def remote_fingerprint(order: CompileOrder) -> str:
    """Returns a digest of the files fetched for a model, or "" for a local model.

    Call it after the model has loaded. It may block.
    """
    found = [_contents_of(file_in(order.source))] if is_fetched(order.source) else []
    if (artifacts := order.spec.artifacts) and is_fetched(artifacts):
        # A program may read its artifacts with its own client and credentials, which we may lack.
        with contextlib.suppress(SetupError):
            found.append(_contents_of(artifacts))
    return cache_key(found) if found else ""


def _contents_of(source: str) -> str:
    if source.startswith(buckets.SCHEMES):
        copies = buckets.cached_copies(source)
        return copies[-1].stem if copies else buckets.digest_of(buckets.listing(source))
    files = locate(source)
    return files.root.name if files.is_folder else sha256_of(files.path(files.names[0]))


def files_beside_the_code(order: CompileOrder, output: str) -> dict[str, tuple[int, int]]:
    """Returns the mtime and size of the other files that code may read, such as settings and labels."""
    written = Path(output).absolute()

    def counts(path: Path) -> bool:
        is_hidden = path.name.startswith(".") and not path.name.startswith(".env")
        is_written = path.suffix in LOGS or path.is_relative_to(written)
        return not is_hidden and not is_written and os.fsdecode(path).isprintable()

    counted = model_marks(order)
    marks = model_marks(order, of_every_file=True)
    return {str(path): mark for path, mark in marks.items() if path not in counted and counts(path)}
