"""The seam between protocols and models."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from haizen.core.columns import Column
from haizen.core.model_spec import Autotune
from haizen.core.registry import Registry
from haizen.core.task_schema import ModelFacts, TaskSchema
from haizen.core.tensors import TensorSpec

DEFAULT_SIGNATURE = "serving_default"


@dataclass(frozen=True)
class Parameter:
    """A parameter of a served Python function. An "object" is a value with fields of its own."""

    name: str
    takes: Literal["image", "text", "bytes", "array", "object", "value"]


@dataclass(frozen=True)
class Signature:
    """One way to call a predictor."""

    name: str
    takes: str  # A name in `core.modality.MODALITIES`, which says what one instance is.
    # What an answer is: named arrays ("tensors"), a handler's `Reply` ("reply") or a function's `Chunk`s
    # ("stream"). Any other word, such as "classes", only labels a value that `schema` describes.
    gives: str
    inputs: tuple[TensorSpec, ...] = ()
    outputs: tuple[TensorSpec, ...] = ()
    parameters: tuple[Parameter, ...] = ()
    method: str = ""  # A SavedModel's method name, such as "tensorflow/serving/regress".
    # If true, the inputs' shapes are only a hint, and the graph itself accepts or refuses each shape.
    has_loose_shapes: bool = False
    # If true, the predictor takes whole requests, reads {"instances": [...]} and writes {"predictions":
    # [...]}.
    reads_instances: bool = False
    # These settings are refused and not ignored. The models inside have them, so a client would expect them
    # to work.
    refused_settings: tuple[str, ...] = ()
    columns: tuple[Column, ...] = ()  # The columns, if it takes "rows". With none, a row is any one value.
    schema: TaskSchema = field(default_factory=TaskSchema, compare=False)


@dataclass(frozen=True)
class Report:
    """What the compiler found for a model, or for one module inside a handler."""

    subject: str = ""  # The module's name. It is empty for the model itself.
    # What the compiler is doing now, or why it is doing nothing, worded as the end of a sentence.
    state: str = ""
    agreement: str = ""  # What counts as the same answer.
    min_agreement: float | None = None
    plan: dict[str, Any] | None = None  # A `runtime.bundles.manifest.Plan`, once there is one.
    # These are one worker's totals for an autotuned build: the answers that were compared with the
    # reference's, those that disagreed, and the fallbacks to the reference.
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
    lanes: int | None = None  # How many of the launch's lanes the predictor can use. None means all.
    # Whether a request runs again after its worker is lost. A request whose batch hung the worker never does.
    retry: Literal["always", "never"] = "always"
    # These JSON Schemas give the "parameters" by name, the "required" names, the "answer", and the
    # "components" that those refer to.
    schemas: dict[str, Any] = field(default_factory=dict)
    can_explain: bool = False  # Whether a request with the header `explain: True` gets an explanation.
    reports: tuple[Report, ...] = ()  # The reports and `build` may change while the predictor serves.
    # Lines for the log. The front logs each line once, however many workers send it.
    news: tuple[str, ...] = ()
    facts: ModelFacts = field(default_factory=ModelFacts)
    long_bytes: int | None = None  # If set, this replaces the modality's `long_bytes`.
    # Set if a request's work grows with its body, as a text's does. Requests then share a batch only up to
    # this many bytes, since a larger one would be no faster.
    batch_bytes: int | None = None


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
    # The predictor should call this between instances. Each call also tells the worker that it is not hung.
    is_wanted: Callable[[], bool] = lambda: True
    # Set by the predictor for the client, such as {"truncated": "true"}.
    notices: dict[str, str] = field(default_factory=dict)
    tokens: int = 0  # The predictor adds how many tokens of text the model read, if it knows.
    # The codec sets this if the reply can go out in pieces. Only then may the predictor use `send`.
    may_stream: bool = False
    # This sends one piece now, from any thread, and blocks while the client lags. The call's answer is the
    # last piece.
    send: Callable[[Any], None] = lambda piece: None


class Predictor(Protocol):
    """A loaded model.

    If the predictor has an `on_change` attribute, the worker sets it to a function that the predictor calls
    after its description changes. If it has a `warm_up` method, every lane except the one that loaded it
    calls that method on its own thread before its first batch.
    """

    description: Description

    def predict(self, calls: Sequence[Call], alone: bool) -> list[list[Any] | Exception]:
        """Returns, for each call in order, one answer per instance or the error that the call caused.

        At most `description.max_batch` calls arrive at once. If this method raises, the worker splits the
        calls that have sent nothing into halves and retries each half. `alone` says that nothing else is
        running, so all cores may be used. Each lane of the worker calls this method from its own thread.
        """
        ...


PREDICTORS = Registry[Callable[..., Predictor]]("predictors")


@dataclass(frozen=True)
class Launch:
    """How to start a deployment's workers."""

    predictor: str  # The predictor's name in `PREDICTORS`. The worker builds it from `arguments`.
    arguments: dict[str, Any]
    # How many batches one worker runs at once. Users' code gets more than one only if it is thread-safe.
    lanes: int = 1
    workers: int = 1
    version: str = "1.0"
    # Users' code may be waiting rather than computing, so it is not held back for want of a core.
    is_user_code: bool = False
    packages: str | None = None  # A folder of packages that comes before the server's own on PYTHONPATH.
    environment: dict[str, str | None] = field(default_factory=dict)  # None removes a variable.
    # A limit that the model's own files set for one run, and that setting's name.
    hang_timeout: float | None = None
    hang_setting: str = ""
    autotune: Autotune = field(default_factory=Autotune)

    @property
    def has_an_express_lane(self) -> bool:
        """The express lane is extra to `lanes`, so any predictor but users' code must be thread-safe."""
        return not self.is_user_code

    @property
    def sockets(self) -> int:
        """A worker has one socket for each lane, then one for any express lane, then the control socket."""
        return self.lanes + self.has_an_express_lane + 1
