"""Unix sockets in folders whose paths are long."""

import contextlib
import os
from collections.abc import Iterator

_MAX_ADDRESS_BYTES = 100


@contextlib.contextmanager
def short_path(path: str) -> Iterator[str]:
    """Yields an address for `path` that is short enough for a Unix socket, and valid until the block ends."""
    if len(os.fsencode(path)) <= _MAX_ADDRESS_BYTES:
        yield path
        return
    folder, name = os.path.split(path)
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{descriptor}/{name}"
    finally:
        os.close(descriptor)
