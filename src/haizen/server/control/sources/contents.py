"""What a source turns out to hold. `app.contents`, which knows the platforms, finds that out."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from haizen.artifacts.versions import Version
from haizen.core.messages import Request
from haizen.core.model_spec import CompileOrder
from haizen.server.models.snapshots import Start


@dataclass(frozen=True)
class Policy:
    """Which of a folder's numbered versions are served."""

    latest: int | None = 1  # How many of the highest versions to serve. None means all.
    only: frozenset[int] | None = None
    labels: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Contents:
    """A source's contents. It is a single model unless `versions` or `models` is set."""

    order: CompileOrder  # The order's source may be the unpacked files.
    first_start: Start | None = None  # See `Snapshots.take`.
    # The folder that `first_start` takes over, which must be deleted if that never runs.
    first_start_folder: Path | None = None
    # A folder's numbered versions. The folder is then watched.
    versions: Mapping[int, Version] = field(default_factory=dict)
    # The versions of each model in an archive, by the archive's name for it. The first is the default.
    models: Mapping[str, Mapping[int, Version]] = field(default_factory=dict)
    unpacked: Path | None = None  # A folder to delete when the source is unloaded or replaced.
    # This reads the warm-up requests in a version's folder, and may block.
    warm_up_requests: Callable[[str], list[Request]] = lambda source: []


# The bool says that the source is a SageMaker archive, whatever it looks like.
Inspect = Callable[[CompileOrder, bool], Awaitable[Contents]]
