"""Let a command find the servers that its user runs on this machine, and each one's temporary key."""

import contextlib
import fcntl
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from haizen.host.files import home_folder, make_private_folder


class LocalServer(NamedTuple):
    url: str
    key: str
    certificate: str | None


def _folder() -> Path:
    return home_folder() / "servers"


@contextlib.contextmanager
def announced(url: str, key: str, certificate: str | None) -> Iterator[None]:
    """Publishes the server's URL and key in a file, which stays locked until the block ends.

    Errors are ignored, because a server works without that file.
    """
    url = url.replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:")
    path = _folder() / f"{os.getpid()}-{url.rpartition(':')[2]}.json"
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):
            make_private_folder("servers")
            local_servers()
            partial = path.with_suffix(".partial")
            held.callback(partial.unlink, missing_ok=True)
            file = held.enter_context(os.fdopen(os.open(partial, os.O_WRONLY | os.O_CREAT, 0o600), "wb", 0))
            fcntl.flock(file, fcntl.LOCK_EX)
            file.write(json.dumps([url, key, certificate and str(Path(certificate).absolute())]).encode())
            partial.replace(path)
            held.callback(path.unlink, missing_ok=True)
        yield


def local_servers() -> list[LocalServer]:
    """Returns the running servers, and removes the files that killed servers left behind."""
    found = []
    for path in _folder().glob("*.json") if os.access(_folder(), os.R_OK) else ():
        with contextlib.suppress(OSError, ValueError), path.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                found.append(LocalServer(*json.load(file)[:3]))
            else:
                path.unlink()
    return sorted(found)
