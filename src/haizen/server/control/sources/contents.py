"""What a source turns out to hold. The layer that knows the platforms finds that out."""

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

    latest: int | None = 1  # How many of the highest; None is all.
    only: frozenset[int] | None = None
    labels: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Contents:
    """One model, unless it has `versions` or `models`."""

    order: CompileOrder  # Its source may be what was unpacked.
    first_start: Start | None = None  # See `Snapshots.take`.
    first_start_folder: Path | None = None  # What `first_start` takes over, to delete if it never runs.
    versions: Mapping[int, Version] = field(default_factory=dict)  # Of a folder, which is then watched.
    # The versions of each model in an archive, by the archive's name for it. The first is the default.
    models: Mapping[str, Mapping[int, Version]] = field(default_factory=dict)
    unpacked: Path | None = None  # A folder to delete when the source is no longer followed.
    # It reads the requests that a version's folder brings along to warm itself with, and may block.
    warm_up_requests: Callable[[str], list[Request]] = lambda source: []


# The flag says that the source is an archive of SageMaker's, whatever it looks like.
Inspect = Callable[[CompileOrder, bool], Awaitable[Contents]]
