"""A bundle's manifest.json. docs/optimise/compiling.md describes the format.

Every later release must read what this one writes: add fields with defaults, and raise FORMAT for a
change that an older release would misread.
"""

from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import msgspec
from msgspec import Struct

from haizen.core.errors import SetupError, one_line
from haizen.core.predictor import Signature
from haizen.core.tensors import Shapes
from haizen.host import cpu
from haizen.host.files import sha256_of
from haizen.runtime.engines.base import Precision, installed_engines
from haizen.runtime.engines.wired import Wiring
from haizen.tasks.base import stored_config
from haizen.tasks.config import TaskConfig
from haizen.tasks.rows.config import RowsConfig

# Every new bundle is written in this format. In formats 1 to 5 the number also told the kind of model.
FORMAT = 6
MANIFEST_FILE = "manifest.json"
GRAPH_FILE = "graph.onnx"
WEIGHTS_FILE = "weights.bin"
CHECKS_FILE = "checks.npz"
SOURCE_FOLDER = "model"  # Holds a model that is kept in its own library's format.


if TYPE_CHECKING:
    StoredTask: TypeAlias = TaskConfig
else:
    StoredTask = Any  # The concrete type depends on the installed tasks, so `Model` converts the value.


class Machine(Struct, frozen=True):
    cpu: str
    features: tuple[str, ...]
    cores: int
    engines: dict[str, str]

    @classmethod
    def here(cls) -> "Machine":
        versions = {name: str(engine.version()) for name, engine in installed_engines().items()}
        return cls(cpu.name(), cpu.features(), cpu.cores(), versions)

    def computes_like(self, other: "Machine") -> bool:
        return (self.cpu, self.features, self.engines) == (other.cpu, other.features, other.engines)


class Guard(Struct, frozen=True):
    """What lets a reduced build of a task that ranks hold its agreement. See docs/optimise/guard.md."""

    margin: float  # float32 answers an instance whose gap is under this. Zero means that none needs it.
    share: float  # Of the judged samples, the share that it would run again.
    agreement: float  # The lower 95% confidence bound on its agreement.
    wider: "Guard | None" = None  # The guard for a CPU on which the build's error is larger, if one holds.

    def falls_short_of(self, agreement: float | None) -> bool:
        return self.agreement < (agreement or 0) - 1e-9


class Moves(Struct, frozen=True):
    """How far a reduced build's answers are from the reference's, over the judged samples."""

    of: Literal["scores", "numbers"]  # Each sample's largest change in a score, or else its relative error.
    typical: float
    one_in_ten: float
    rarest: float
    rarest_one_in: int  # This is 100, or the number of samples if that is less.


class Build(Struct, frozen=True):
    engine: str
    precision: Precision | Literal["float64"]  # Only a graph of rows is in float64.
    graph: str
    # The build's relative error on the bundle's samples, on the CPU where its agreement was judged.
    error: float | None = None
    wiring: Wiring | None = None
    variant: str = ""
    # A reduced build's relative error on each stored check that has an answer, on the machine of its plan.
    check_errors: tuple[float | None, ...] = ()
    # True if the build lets the rows of a batch affect each other although the model does not, as when int8
    # computes one scale for a whole run.
    mixes_rows: bool = False
    packs: bool = False  # True if its graph skips padding, so that runs are formed by a budget of tokens.
    guard: Guard | None = None

    @property
    def name(self) -> str:
        return f"{self.engine}{self.variant and '-'}{self.variant} {self.precision}"

    @property
    def is_reduced(self) -> bool:
        return self.precision in ("bfloat16", "int8")


class Layout(Struct, frozen=True):
    """How a build uses the cores. `runtime.engines.runner.Runner` explains `lanes` and `wide`."""

    lanes: int = 1
    wide: bool = True
    max_batch: int = 1
    buckets: tuple[Shapes, ...] = ()
    run_tokens: int = 0  # The budget of a build that packs.


class Candidate(Struct, frozen=True):
    """One row of the report."""

    build: Build
    outcome: Literal["chosen", "passed", "failed", "skipped"]
    reason: str = ""
    agreed: int = 0
    judged: int = 0
    latency_ms: float | None = None
    per_second: float | None = None
    layout: Layout = Layout()
    # True if the build failed although nothing is broken: its engine does not suit the graph or the CPU, or
    # its precision changes too many answers. A crash, or wrong numbers in float32, is not harmless.
    is_harmless: bool = False
    moves: Moves | None = None

    def falls_short_of(self, agreement: float | None) -> bool:
        if self.build.guard:
            return self.build.guard.falls_short_of(agreement)
        return self.agreed < (agreement or 0) * self.judged - 1e-9

    def held_to(self, agreement: float | None) -> "Candidate":
        """Returns the candidate, ruled out if it is a reduced build that passed only a lower threshold."""
        has_passed = self.build.is_reduced and self.outcome in ("chosen", "passed")
        if not (agreement and has_passed and self.falls_short_of(agreement)):
            return self
        reason = f"its agreement is under {agreement:.1%}"
        if self.build.guard:
            reason = f"its guard was fitted for less than {100 * agreement:g}%; give --samples to fit another"
        return msgspec.structs.replace(
            self, outcome="failed", reason=reason, is_harmless=True, latency_ms=None, per_second=None
        )


class Plan(Struct, frozen=True):
    """What was measured on one machine, and what runs there."""

    machine: Machine
    candidates: tuple[Candidate, ...]
    notes: tuple[str, ...] = ()

    @property
    def chosen(self) -> Candidate:
        return next(candidate for candidate in self.candidates if candidate.outcome == "chosen")


class Model(Struct, frozen=True):
    """The facts about a compiled model that are the same on every machine."""

    name: str
    task: StoredTask
    graph: Signature  # The signature of GRAPH_FILE, the model's own graph.
    task_graph: str = GRAPH_FILE  # The graph with the task's pre-processing folded in.
    buckets: tuple[Shapes, ...] = ()
    batch_sizes: tuple[int, ...] = ()  # The sizes that the user named. If empty, the compiler searches.
    rows_are_independent: bool = False
    # For a model in TensorFlow's format, which has no GRAPH_FILE: the build that runs it as it is.
    reference: Build | None = None
    other_signatures: tuple[Signature, ...] = ()
    # A transformer's `task_graph` as `compiler.rewrites.transformer` leaves it, and whether that packs.
    optimised_graph: str = ""
    packs: bool = False
    # The highest --min-agreement that the fast decoder met on the samples, or 1 if there were none.
    decoder_agreement: float = 1

    def __post_init__(self) -> None:
        if not isinstance(self.task, TaskConfig):
            msgspec.structs.force_setattr(self, "task", stored_config(self.task))

    @property
    def reference_build(self) -> Build:
        return self.reference or Build("onnxruntime", "reference", self.task_graph)

    @property
    def graph_buckets(self) -> tuple[Shapes, ...]:
        """The buckets, unless they describe other inputs that the task has put in front of the graph's."""
        names = {spec.name for spec in self.graph.inputs}
        return tuple(shapes for shapes in self.buckets if shapes.keys() <= names)

    def build_for(self, engine: str, precision: Precision) -> Build:
        """Returns the build of the fastest graph that the engine is known to gain from."""
        if self.optimised_graph and getattr(installed_engines().get(engine), "runs_optimised_graphs", False):
            return Build(engine, precision, self.optimised_graph, packs=self.packs)
        return Build(engine, precision, self.task_graph)

    @property
    def labels(self) -> tuple[str, ...]:
        return self.task.classes.labels if hasattr(self.task, "classes") else ()


class Manifest(Struct, frozen=True):
    format: int
    haizen: str
    model: Model
    plan: Plan
    agreement: str
    files: dict[str, str]  # The SHA-256 of each file beside the manifest.
    # The target that the bundle was compiled for. If set, the bundle runs only on ONNX Runtime.
    target: str = ""


def parse_manifest(data: bytes, origin: str) -> Manifest:
    try:
        found = msgspec.json.decode(data, type=_Versioned).format
        if found > FORMAT:
            raise SetupError(
                f"{origin} has bundle format {found}; this haizen reads up to {FORMAT}. Upgrade it"
            )
        manifest = msgspec.json.decode(data, type=Manifest)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise SetupError(f"{origin} is corrupt: {MANIFEST_FILE}: {one_line(error)}") from error
    for name in manifest.files:
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise SetupError(f"{origin} names a file outside the bundle: {name!r}")
    if all(each.outcome != "chosen" for each in manifest.plan.candidates):
        raise SetupError(f"{origin} is corrupt: {MANIFEST_FILE} has no chosen build")
    model, builds = manifest.model, passing_builds(manifest.plan)
    needed = {model.task_graph, model.reference.graph if model.reference else GRAPH_FILE, CHECKS_FILE}
    needed |= {model.optimised_graph} - {""}
    needed |= {build.graph for build in builds} | {
        b.wiring.rest for b in builds if b.wiring and b.wiring.rest
    }
    if isinstance(model.task, RowsConfig):
        needed = {CHECKS_FILE, GRAPH_FILE if model.task.coverage else model.task.original}
        needed |= {model.task.original} - {""}
    if missing := needed - manifest.files.keys():
        raise SetupError(f"{origin} is corrupt: it has no {min(missing)!r}")
    return manifest


class _Versioned(Struct):
    format: int


def passing_builds(plan: Plan) -> list[Build]:
    return [candidate.build for candidate in plan.candidates if candidate.outcome in ("chosen", "passed")]


def read_manifest(folder: Path) -> Manifest:
    return parse_manifest((folder / MANIFEST_FILE).read_bytes(), str(folder))


def write_manifest(folder: Path, manifest: Manifest) -> None:
    (folder / MANIFEST_FILE).write_bytes(msgspec.json.format(msgspec.json.encode(manifest)))


def checksums(folder: Path) -> dict[str, str]:
    files = (path for path in sorted(folder.rglob("*")) if path.is_file() and path != folder / MANIFEST_FILE)
    return {path.relative_to(folder).as_posix(): sha256_of(path) for path in files}


def is_intact(folder: Path) -> bool:
    """Whether an unpacked bundle is there and matches its checksums."""
    try:
        return read_manifest(folder).files == checksums(folder)
    except (OSError, SetupError):
        return False
