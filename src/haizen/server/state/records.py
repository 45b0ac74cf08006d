"""Endpoints and jobs as they are stored. A new field needs a default that keeps old records right."""

import time
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct, field

from haizen.core.errors import BadInput
from haizen.core.model_spec import BUNDLE_KEYS, CompileOrder, ModelSpec
from haizen.core.specs import BatchOptions
from haizen.core.strict import hint

# Labels hold what a platform's API must report back. Each platform prefixes its own keys.
Labels = dict[str, Any]


class SnapshotPaths(Struct, frozen=True):
    """Where a model's files are within its snapshot's folder."""

    source: str
    artifacts: str | None = None
    is_compiled: bool = False


class Snapshot(Struct, frozen=True):
    """A model as it was when it was deployed, whatever has become of its source."""

    id: str  # The name of the snapshot's folder.
    spec: ModelSpec
    copy: SnapshotPaths | None  # None if there are no files to start it from again.
    fingerprint: str = ""

    def order(self, name: str, models: Path) -> CompileOrder:
        if self.copy is None:
            raise BadInput(
                f"that version of {name} cannot start again: {self.spec.source} changed before it was kept"
            )
        order, folder, copy = self.spec.order(name), models / self.id, self.copy
        spec = order.spec.changed(source=str(folder / copy.source), refresh=False)
        if copy.artifacts is not None:
            spec = spec.changed(artifacts=str(folder / copy.artifacts))
        # Of the compiling settings only min_agreement still applies, to builds that autotune makes.
        if copy.is_compiled:
            spec = spec.without(set(BUNDLE_KEYS) - {"min_agreement"})
        return CompileOrder(name, spec)


class VersionRecord(Struct, frozen=True):
    number: int
    model: Snapshot
    alias: str = ""
    created: float = field(default_factory=time.time)
    labels: Labels = {}
    is_unbatched: bool = False  # Whether the model's config.pbtxt has a max_batch_size of 0.
    # The next two fields are set only in records that are held in memory.
    # If true, replies give the version that the model's files name, such as "1.0", and not `number`.
    has_its_own_name: bool = False
    stays_warm: bool = False  # If true, the version runs even with no traffic.


class Shadow(Struct, frozen=True):
    version: int
    percent: float


class Canary(Struct, frozen=True):
    """The percentages above which a version rolls itself back."""

    version: int
    errors: float | None
    disagreement: float | None
    judge_after: int


class Traffic(Struct, frozen=True):
    weights: dict[int, float] = {}  # Percentages by version number. A version that is listed runs, even at 0.
    sticky: str = ""
    shadow: Shadow | None = None
    canary: Canary | None = None
    labels: dict[str, int] = {}  # Other names for versions, from a models.config.

    @property
    def running(self) -> list[int]:
        return sorted({*self.weights, *([self.shadow.version] if self.shadow else [])})

    @property
    def serving(self) -> list[int]:
        return [number for number, weight in self.weights.items() if weight]


class Declared(Struct, frozen=True):
    """The command line or config file that an endpoint last followed."""

    words: str  # A digest of the command line's settings or of the declaration.
    specs: tuple[ModelSpec, ...]
    files: str = ""  # A digest of the specs' files, as they were at the endpoint's last change.
    # For code, this maps a digest of each file's path to a digest of the file.
    each_file: dict[str, str] = {}


class EndpointRecord(Struct, frozen=True):
    name: str
    versions: tuple[VersionRecord, ...] = ()
    traffic: Traffic = Traffic()
    history: tuple[int, ...] = ()  # The versions that have had all the traffic, the latest last.
    last_number: int = 0
    note: str = ""  # Why the endpoint last changed by itself, as in a canary's rollback.
    declared: Declared | None = None
    labels: Labels = {}
    created: float = field(default_factory=time.time)
    changed: float = 0

    def numbered(self, number: int) -> VersionRecord:
        return next(each for each in self.versions if each.number == number)

    def version(self, name: str) -> VersionRecord:
        """Finds a version by number or alias.

        If several have the alias, a running one wins, then the newest.
        """
        running = self.traffic.running
        newest_first = sorted(self.versions, key=lambda each: (each.number in running, each.number))[::-1]
        by_number = (each for each in newest_first if name.removeprefix("v") == str(each.number))
        if found := next(
            (each for each in newest_first if name and each.alias == name), next(by_number, None)
        ):
            return found
        known = [str(each.number) for each in self.versions] + [e.alias for e in self.versions if e.alias]
        raise BadInput(f"{self.name} has no version {name[:40]!r}; {hint(name, known, 'versions')}")


JobState = Literal["queued", "running", "succeeded", "failed", "cancelled"]


class JobRecord(Struct, frozen=True):
    id: str
    name: str  # The name of the endpoint or the model.
    model: Snapshot
    options: BatchOptions
    layout: str = ""  # The platform whose input and output formats the job uses, if any.
    labels: Labels = {}
    state: JobState = "queued"
    error: str = ""
    done: int = 0
    failed: int = 0
    total: int | None = None
    created: float = field(default_factory=time.time)
    ended: float | None = None
    notices: dict[str, int] = {}  # For each kind of notice, the number of records that have one.

    @property
    def is_over(self) -> bool:
        return self.state not in ("queued", "running")


def snapshots_of(record: object) -> list[str]:
    """Returns the ids of the snapshots that a record of any kind needs."""
    if isinstance(record, EndpointRecord):
        return [each.model.id for each in record.versions if each.model.copy]
    if isinstance(record, JobRecord) and record.model.copy and record.state != "succeeded":
        return [record.model.id]
    return []
