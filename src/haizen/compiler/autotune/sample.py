"""A bounded sample of distinct live inputs, in a folder that `--samples` could read."""

import hashlib
import math
import os
import shutil
import threading
from pathlib import Path

from haizen.compiler.checking.samples import MIN_CALIBRATION, needed_to_judge
from haizen.core.settings import MB

MAX_BYTES = 1000 * MB
_MAX_FILES, _MAX_ANSWER_BYTES = 1300, 200 * MB
# After this many repeated inputs in a row, the traffic is taken to have nothing new to add.
_PATIENCE = 100


def answer_file(folder: Path, data: bytes) -> Path:
    """Returns where float32's answer to an input is kept, hidden so that it is not read as a sample."""
    return folder / f".answer-{_name_of(data)}"


def _name_of(data: bytes) -> str:
    return hashlib.sha1(data, usedforsecurity=False).hexdigest()


class LiveSample:
    """A sample in a folder that a server's workers share.

    Files are named by their hash, so none is stored twice.
    """

    def __init__(self, folder: Path, min_agreement: float) -> None:
        self.folder = folder
        judged = needed_to_judge(min_agreement)
        self._least = judged + MIN_CALIBRATION
        # A quarter calibrates, which leaves twice as many to judge as the compiler insists on.
        self.wanted = min(math.ceil(2 * judged * 4 / 3), _MAX_FILES)
        self.held = self._bytes = self._repeats = 0

    def offer(self, data: bytes, suffix: str, answer: bytes | None = None) -> None:
        """`answer` spares the compiler from running the reference on this input."""
        path = self.folder / f"{_name_of(data)}{suffix}"
        if path.exists():
            self._repeats += 1
        elif self.held < self.wanted and len(data) * self._least <= MAX_BYTES:
            self.folder.mkdir(parents=True, exist_ok=True)
            if answer and len(answer) * self.wanted <= _MAX_ANSWER_BYTES:
                self._write(answer_file(self.folder, data), answer)
            self._write(path, data)
            self._repeats = 0
        elif not self.held:
            raise OSError(f"inputs of {len(data) / MB:.0f} MB are too large to keep {self._least} of")
        sizes = [each.stat().st_size for each in os.scandir(self.folder) if each.name[0] != "."]
        self.held, self._bytes = len(sizes), sum(sizes)

    def _write(self, path: Path, data: bytes) -> None:
        partial = self.folder / f".{os.getpid()}-{threading.get_ident()}"
        partial.write_bytes(data)
        partial.replace(path)

    @property
    def is_complete(self) -> bool:
        is_all_there_is = self._repeats >= _PATIENCE or self._bytes >= MAX_BYTES
        return self.held >= self.wanted or (is_all_there_is and self.held >= self._least)

    def delete(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
