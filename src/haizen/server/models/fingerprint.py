"""Tell one state of a model's local files from another."""

import contextlib

from haizen.artifacts.changes import fingerprint_of, model_marks
from haizen.core.model_spec import CompileOrder
from haizen.host.files import cache_key, sha256_of


def fingerprint(order: CompileOrder, of_every_file: bool, by_contents: bool) -> str:
    """Returns a digest of the model's files, and may block.

    Fronts that share a state each have their own copy of the files, so they must compare `by_contents`.
    """
    if not by_contents:
        return fingerprint_of(order, of_every_file)
    digests = []
    for path in sorted(model_marks(order, of_every_file)):
        with contextlib.suppress(OSError):
            digests.append((str(path), path.is_file() and sha256_of(path)))
    return cache_key(digests)
