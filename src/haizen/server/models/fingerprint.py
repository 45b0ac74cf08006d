"""Tell one state of a model's local files from another."""

import contextlib

from haizen.artifacts.changes import fingerprint_of, model_marks
from haizen.core.model_spec import CompileOrder
from haizen.host.files import cache_key, sha256_of


def fingerprint(order: CompileOrder, of_every_file: bool, by_contents: bool) -> str:
    """It may block. Fronts that share a state each have their own files, so they go by contents."""
    if not by_contents:
        return fingerprint_of(order, of_every_file)
    digests = []
    for path in sorted(model_marks(order, of_every_file)):
        with contextlib.suppress(OSError):
            digests.append((str(path), path.is_file() and sha256_of(path)))
    return cache_key(digests)
