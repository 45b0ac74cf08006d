"""The names of a model's classes, from --labels or from a file beside the model."""

import contextlib
import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from haizen.artifacts.files import ModelFiles
from haizen.artifacts.kinds import is_a_path
from haizen.artifacts.relative import labels_beside
from haizen.core.errors import BadInput, SetupError
from haizen.core.settings import LABEL_FILES
from haizen.serialization.synset import MAX_BYTES, read_synset
from haizen.tasks.common.classes.recognition import imagenets_labels

NO_CLASSES = "--labels names the classes of a classifier, a detector or a segmenter"
_PLACEHOLDER = re.compile(r"(LABEL_)?\d+")


@dataclass(frozen=True)
class Labels:
    """A file's bytes, read once so that the cache's key describes what is compiled.

    They are parsed only when a task needs them, since a file beside a model may be about something else.
    """

    origin: str
    data: bytes
    kind: Literal["flag", "synset", "beside"]
    rival: "Labels | None" = None  # A second file beside the model.

    @classmethod
    def read(
        cls, path: Path, kind: Literal["flag", "synset", "beside"], rival: "Labels | None" = None
    ) -> "Labels":
        origin = f"--labels {path.name}" if kind == "flag" else path.name
        try:
            with path.open("rb") as file:
                return cls(origin, file.read(MAX_BYTES + 1), kind, rival)
        except OSError as error:
            raise SetupError(f"{'--labels ' * (kind == 'flag')}{path}: {error.strerror}") from None

    @property
    def key(self) -> str:
        return f"{self.kind} {hashlib.sha256(self.data).hexdigest()} {self.rival.key if self.rival else ''}"

    def names(self) -> tuple[str, ...]:
        try:
            names = read_synset(self.data)
        except BadInput as error:
            raise SetupError(f"{self.origin}: {error}") from None
        if self.rival and self.rival.names() != names:
            raise SetupError(f"{self.origin} and {self.rival.origin} differ; choose one with --labels")
        return names

    def over(self, known: Sequence[str]) -> tuple[tuple[str, ...], str]:
        """Returns the names to use when the model's own files give `known`, and a note for the report.

        A file that merely lies there does not overrule real names, which the model's library answers with.
        """
        are_real = not all(map(_PLACEHOLDER.fullmatch, known)) and tuple(known) != imagenets_labels()
        if self.kind != "beside" or not are_real:
            return self.names(), f"The classes are those of {self.origin}."
        with contextlib.suppress(SetupError):
            if self.names() == tuple(known):
                return tuple(known), f"The classes are those of {self.origin}."
        return tuple(known), (
            f"{self.origin} is not used, because the model's config names its classes differently; "
            f"--labels {self.origin} overrules the config."
        )


def given_labels(given: str | None) -> Labels | None:
    """Reads --labels, which is a file's path or the JSON itself."""
    if given is None:
        return None
    if given.lstrip().startswith(("{", "[")):
        labels = Labels("--labels", given.encode(errors="replace"), "flag")
    elif is_a_path(given):
        labels = Labels.read(Path(given).expanduser(), "flag")
    else:
        raise SetupError("--labels takes a file on the server's machine, or the JSON itself, and not a URL")
    labels.names()  # A faulty file is refused before the model is fetched.
    return labels


def labels_among(files: ModelFiles, model: Path | None = None) -> Labels | None:
    """Reads the labels.txt or classes.txt at the top of a model's folder, or else beside its file."""
    paths = [files.path(name) for name in LABEL_FILES if name in files.names]
    if files.is_folder and not paths and model and model.is_relative_to(files.root):
        beside = (model.parent.relative_to(files.root) / name for name in LABEL_FILES)
        paths = [files.path(str(name)) for name in beside if str(name) in files.names]
    found = None
    for path in reversed(paths or labels_beside(files.source)):
        found = Labels.read(path, "beside", found)
    return found
