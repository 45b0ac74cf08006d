"""What a task provides to a worker. `tasks.compiling` has what it provides to the compiler."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Generic, Protocol, TypeVar

import msgspec

from haizen.core.model_spec import INSTALLED_TASKS
from haizen.core.predictor import Signature
from haizen.core.registry import Registry
from haizen.core.task_schema import ModelFacts
from haizen.core.tensors import Array, Tensors
from haizen.tasks.common.features import Features, of_tensors
from haizen.tasks.comparator import Comparator
from haizen.tasks.compiling import TaskCompiler
from haizen.tasks.config import TaskConfig
from haizen.tasks.prepared import Prepared as Prepared

Config = TypeVar("Config", bound=TaskConfig)


class Companion(Protocol):
    """Another signature of a task's graph, as a pair's score is to a reranker. Its members are as a task's.

    The task's own `read`, `padding` and `has_several_rows` must suit its feeds too. A request reaches it by
    its name, or by sending the fields that its `schema.instance` requires.
    """

    signature: Signature
    has_several_rows: bool

    def prepare(self, instance: Any, parameters: Mapping[str, Any], notices: dict[str, str]) -> Prepared: ...

    def present(self, numbers: Tensors, parameters: Mapping[str, Any], context: Any) -> Any: ...


class Task(ABC, Generic[Config]):
    """Turns an instance into a graph's inputs, and its outputs into an answer. It must be thread-safe."""

    config_type: ClassVar[type[TaskConfig]]
    signature: Signature  # Its `schema` is all that protocols, OpenAPI and pipelines know of the task.
    agreement: str  # A few words for the report that describe what `agrees` tests.
    comparator = Comparator()
    facts = ModelFacts()  # A task sets those that it has in its constructor.
    companions: Sequence[Companion] = ()
    # Each input's filler, if the second axis is a sequence that may be padded. `read` must cut the padding.
    padding: Mapping[str, int] | None = None
    # Whether `prepare` may give several rows along the first axis, each of which is a whole input for the
    # graph. They run in batches that suit the build, and `read` gets all their outputs, in order.
    has_several_rows = False
    # Whether `prepare` takes so long, as decoding a photo does, that every core should have a lane.
    is_slow_to_prepare = False
    # A request with a larger body yields to short ones. None leaves that size to the modality.
    long_bytes: int | None = None
    ranks = False  # Whether the task has `lead`, so that a reduced build can be guarded.

    def __init__(self, config: Config, graph: Signature, folder: Path) -> None:
        """`graph` describes the model's own graph, and `folder` holds the bundle's files."""
        self.config, self.graph = config, graph

    @staticmethod
    @abstractmethod
    def compiler() -> TaskCompiler[Any]:
        """Returns the task's compiler. Import it inside this method, so that workers do not load it."""

    @abstractmethod
    def prepare(self, instance: Any, parameters: Mapping[str, Any], notices: dict[str, str]) -> Prepared:
        """Converts an instance to the graph's feeds.

        It must raise a HaizenError for a bad instance. `parameters` are the request's, and are empty while
        a model is compiled. Anything that it adds to `notices` is sent to the client.
        """

    @abstractmethod
    def read(self, feeds: Tensors, outputs: Tensors) -> Tensors:
        """Returns the numbers that the answer rests on, free of padding. Builds are compared on these."""

    @abstractmethod
    def present(self, numbers: Tensors, parameters: Mapping[str, Any], context: Any) -> Any:
        """Returns the answer: a JSON-like value, a `Picture`, or named arrays if the task gives tensors."""

    @abstractmethod
    def agrees(self, numbers: Tensors, reference: Tensors) -> bool:
        """Whether a user would take the two for the same answer. A build of int8 is judged by this."""

    def lead(self, numbers: Tensors, answer: Tensors) -> float:
        """Returns how far, in logits, `numbers` are from overturning the answer that `answer` gives.

        It must be positive only if `agrees(answer, numbers)`. With a build's own numbers for both, it is that
        build's gap, which a guard compares with its margin on every instance. So it must be quick.
        """
        raise NotImplementedError

    def scores(self, numbers: Tensors) -> Array | None:
        """Returns the scores that a reply would show, if it has any. The report says how far they move."""
        return None

    def input_features(self, feeds: Tensors) -> Features:
        """Returns what the drift figure compares of an input."""
        return of_tensors(feeds, self.graph.inputs, with_the_largest=False)

    def prediction_features(self, numbers: Tensors) -> Features:
        return of_tensors(numbers, self.graph.outputs, with_the_largest=True)


TASKS: Registry[type[Task[Any]]] = INSTALLED_TASKS


def create_task(config: TaskConfig, graph: Signature, folder: Path) -> Task[Any]:
    return TASKS[config.task_name](config, graph, folder)


def compiler_of(config: TaskConfig) -> TaskCompiler[Any]:
    return TASKS[config.task_name].compiler()


def stored_config(stored: Any) -> TaskConfig:
    """Reads a config that has been through JSON. Raises a SetupError if its task is not installed."""
    if not isinstance(stored, dict) or not isinstance(stored.get("type"), str):
        raise ValueError("the task has no `type`")
    return msgspec.convert(stored, TASKS[stored["type"]].config_type)
