"""The seam between protocols and models."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from haizen.core.columns import Column
from haizen.core.model_spec import Autotune
from haizen.core.registry import Registry
from haizen.core.task_schema import TaskSchema
from haizen.core.tensors import TensorSpec

DEFAULT_SIGNATURE = "serving_default"


@dataclass(frozen=True)
class Parameter:
    """One of a Python function's. An "object" is a value with fields of its own."""

    name: str
    takes: Literal["image", "text", "bytes", "array", "object", "value"]


@dataclass(frozen=True)
class Signature:
    """One way to call a predictor."""

    name: str
    takes: str  # A name in `core.modality.MODALITIES`, which says what one instance is.
    # An answer is named arrays ("tensors"), a handler's `Reply` ("reply"), a function's `Chunk`s ("stream").
    # Any other is a value that `schema` describes, and this is only a word for it, such as "classes".
    gives: str
    inputs: tuple[TensorSpec, ...] = ()
    outputs: tuple[TensorSpec, ...] = ()
    parameters: tuple[Parameter, ...] = ()
    method: str = ""  # What a SavedModel calls its kind, such as "tensorflow/serving/regress".
    # The inputs' shapes are only a hint, and the graph judges what it is given.
    has_loose_shapes: bool = False
    # It takes requests, and reads {"instances": [...]} and writes {"predictions": [...]} by itself.
    reads_instances: bool = False
    # It is made of models that have these, so a client would expect them to work.
    refused_settings: tuple[str, ...] = ()
    columns: tuple[Column, ...] = ()  # Of "rows". With none, a row is one value of any kind.
    schema: TaskSchema = field(default_factory=TaskSchema, compare=False)


@dataclass(frozen=True)
class Report:
    """What the compiler found for a model, or for one module inside a handler."""

    subject: str = ""  # The module. Empty is the model itself.
    state: str = ""  # What is happening now, or why nothing is, as a sentence's end.
    agreement: str = ""  # What counts as the same answer.
    min_agreement: float | None = None
    plan: dict[str, Any] | None = None  # A `runtime.bundles.manifest.Plan`, once there is one.
    # One worker's totals for a learnt build: answers compared with the reference's, and what came of it.
    compared: int = 0
    disagreed: int = 0
    fallbacks: int = 0


@dataclass(frozen=True)
class Description:
    """What the front knows of a predictor. The first signature is the default."""

    signatures: tuple[Signature, ...]
    max_batch: int = 1
    build: str = ""
    batch_delay: float = 0.0  # Seconds that a request may wait for others to fill its batch.
    lanes: int | None = None  # How many of the launch's lanes it can use; None is all.
    # Whether a request runs again after its worker is lost. One whose batch hung the worker never does.
    retry: Literal["always", "never"] = "always"
    # JSON Schemas: "parameters" by name, the "required" names, the "answer", and the "components" of those.
    schemas: dict[str, Any] = field(default_factory=dict)
    can_explain: bool = False  # With the header `explain: True`, it answers why.
    reports: tuple[Report, ...] = ()  # These and `build` may change while it serves.
    news: tuple[str, ...] = ()  # For the log, which has each line once, however many workers bring it.


@dataclass(frozen=True, slots=True)
class Chunk:
    """One piece of a streamed value."""

    value: Any


# The answer of a call whose chunks were all sent.
END_OF_STREAM = Chunk(None)


@dataclass(slots=True)
class Call:
    """One request, decoded."""

    signature: Signature
    instances: list[Any]
    parameters: Mapping[str, Any]
    # Ask between instances. Asking also tells the worker that the call is not hung.
    is_wanted: Callable[[], bool] = lambda: True
    # Set by the predictor for the client, such as {"truncated": "true"}.
    notices: dict[str, str] = field(default_factory=dict)
    # Set by the codec, if this call's reply can go out in pieces. Only then may `send` be used.
    may_stream: bool = False
    # Sends one piece now, from any thread, and blocks while the client lags. The answer is the last piece.
    send: Callable[[Any], None] = lambda piece: None


class Predictor(Protocol):
    """A loaded model.

    If it has `on_change`, the worker sets that to hear of a new description. If it has `warm_up`, each lane
    but the one that loaded it calls that on its own thread, before its first batch.
    """

    description: Description

    def predict(self, calls: Sequence[Call], alone: bool) -> list[list[Any] | Exception]:
        """For each call, in order, one answer per instance or the error that this call caused.

        At most `description.max_batch` calls arrive at once. If this raises, the worker retries each
        half of the calls that have sent nothing. `alone` says that nothing else is running, so all cores
        may be used. Each lane of the worker calls this from its own thread.
        """
        ...


PREDICTORS = Registry[Callable[..., Predictor]]("predictors")


@dataclass(frozen=True)
class Launch:
    """How to start a deployment's workers."""

    predictor: str  # Its name in `PREDICTORS`. It is made from `arguments`.
    arguments: dict[str, Any]
    lanes: int = 1  # Batches that one worker runs at once. Users' code has more only if it is thread-safe.
    workers: int = 1
    version: str = "1.0"
    # Users' code may be waiting rather than computing, so it is not held back for want of a core.
    is_user_code: bool = False
    packages: str | None = None  # A folder that lies over the server's packages.
    environment: dict[str, str | None] = field(default_factory=dict)  # None removes a variable.
    # A limit that the model's own files set for one run, and that setting's name.
    hang_timeout: float | None = None
    hang_setting: str = ""
    autotune: Autotune = field(default_factory=Autotune)

    @property
    def has_an_express_lane(self) -> bool:
        """It comes on top of `lanes`, so a predictor that is not users' code must be thread-safe."""
        return not self.is_user_code

    @property
    def sockets(self) -> int:
        """One for each lane, then one for the express lane if it has one, then the control socket."""
        return self.lanes + self.has_an_express_lane + 1
