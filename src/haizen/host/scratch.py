"""A temporary folder for the life of one server. A later server removes those of any that was killed."""

import contextlib
import fcntl
import itertools
import os
import re
import shutil
import tempfile
from pathlib import Path

_PREFIX = "haizen-scratch-"


class Scratch:
    def __init__(self) -> None:
        self._folder: Path | None = None
        self._numbers = itertools.count()

    def new_path(self) -> Path:
        """Returns a unique path in the folder. Nothing exists at that path yet."""
        return self.path_for(str(next(self._numbers)))

    def path_for(self, name: str) -> Path:
        if self._folder is None:
            _sweep()
            self._folder = Path(tempfile.mkdtemp(prefix=_PREFIX))
            self._lock = os.open(self._folder, os.O_RDONLY)
            fcntl.flock(self._lock, fcntl.LOCK_EX)
        return self._folder / name

    def renamed(self, message: str, name: str) -> str:
        """Returns the message with `name` in place of each scratch path, which means nothing to users."""
        return (
            re.sub(rf"{re.escape(str(self._folder))}/\d+", lambda _: name, message)
            if self._folder
            else message
        )

    def remove(self) -> None:
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
            os.close(self._lock)
            self._folder = None


def _sweep() -> None:
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError), contextlib.ExitStack() as opened:
            lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            opened.callback(os.close, lock)
            # An empty folder may belong to a server that has just made it and is about to lock it.
            if os.fstat(lock).st_uid == os.getuid() and any(folder.iterdir()):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)
