"""A source's files, wherever they are."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from haizen.core.model_spec import ModelSpec


@dataclass(frozen=True)
class ModelFiles:
    """One file or a folder. Remote files are fetched only when `path` asks for them."""

    source: str  # The source as the user wrote it, for use in messages.
    root: Path
    names: tuple[str, ...]
    is_folder: bool
    fetch: Callable[[str], None] = lambda name: None
    # What the user says of the files, such as their task. The compiler sets it, for importers and tasks.
    spec: ModelSpec = ModelSpec()  # noqa: RUF009 (frozen)
    sizes: Mapping[str, int] = field(default_factory=dict)  # In bytes, where a remote listing gives them.

    def path(self, name: str) -> Path:
        self.fetch(name)
        return self.root / name
