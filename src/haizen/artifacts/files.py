"""A source's files, wherever they are."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class ModelFiles:
    """One file or a folder. Remote files are fetched only when `path` asks for them."""

    source: str  # The source as the user wrote it, for use in messages.
    root: Path
    names: tuple[str, ...]
    is_folder: bool
    fetch: Callable[[str], None] = lambda name: None

    def path(self, name: str) -> Path:
        self.fetch(name)
        return self.root / name
