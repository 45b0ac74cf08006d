"""What a task provides to the compiler. Only `examples`, and `recognise` or `fitted`, are needed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

from haizen.artifacts.files import ModelFiles
from haizen.core.errors import SetupError
from haizen.core.model_spec import ModelSpec
from haizen.core.predictor import Signature
from haizen.core.tensors import Shapes, Tensors, TensorSpec
from haizen.tasks.config import TaskConfig
from haizen.tasks.config_files import UnknownTask
from haizen.tasks.library import Library

if TYPE_CHECKING:
    import onnx

Config = TypeVar("Config", bound=TaskConfig)


@dataclass(frozen=True)
class SavedGraph:
    """The model's own graph."""

    model: "onnx.ModelProto"  # Its large weights are in a file of their own.
    signature: Signature
    run: Callable[[Tensors], Tensors]  # This runs the graph without optimisations.
    asked_shapes: Sequence[Shapes] = ()  # These are from --input-shapes.
    is_shape_guessed: bool = False  # Whether its importer had to guess the size that it takes.


@dataclass(frozen=True)
class Loaded:
    """What an importer has loaded through the model's own library."""

    model: Any = None
    tokenizer: Any = None
    has_weights: bool = False  # Whether the library could load the model, if the importer has not.


class TaskCompiler(Generic[Config]):
    """A task's hooks for the compiler, which calls them in the order in which they are defined."""

    # With "image", `recognise` is called only for a model whose files describe pictures. With "text", it is
    # called only for one that has a tokenizer, which the bundle then gets. With None, it is called for every
    # model.
    family: Literal["image", "text"] | None = None
    # How a transformers model is exported: with its head or without, and with how many of its outputs.
    exports_the_head = True
    exported_outputs: int | None = 1
    takes_preprocess = False  # Whether --preprocess may say how a bare graph's photos are prepared.
    # If this is False, each instance runs alone at its own size, and no build is specialised for a shape.
    joins_requests = True
    # These are tried if the user names neither shapes nor batch sizes, and the graph takes them.
    usual_batch_sizes: tuple[int, ...] = ()
    # The inputs for which a build must refuse an index out of range. None means all integer inputs.
    index_inputs: tuple[str, ...] | None = None
    # An input that has a single 1 in each row, at the only token that the task's graph reads in the end.
    token_marks: str | None = None

    def recognise(self, files: ModelFiles, graph: "onnx.GraphProto | None") -> Config | None:
        """Returns None if the files describe another task. `graph` is None until the model is exported.

        Raises UnknownTask if they describe this task with a setting that is not reproduced. Read only
        config.json and files named NAME_config.json, since the cache's key covers those and few others.
        """
        return None

    def recognise_as_named(self, files: ModelFiles, graph: "onnx.GraphProto | None") -> Config | None:
        """Is called in place of `recognise` when --task names this task, and no other task is then asked.

        It may take a model that `recognise` leaves to another task, and may read the flags in `files.spec`.
        Raises UnknownTask with the reason if the model cannot do the task.
        """
        return self.recognise(files, graph)

    def transformers_class(self, files: ModelFiles) -> tuple[str, dict[str, Any]] | None:
        """Returns the class to export and the settings to load it with, if the task needs another class."""
        return None

    def library(self, config: Config, files: ModelFiles, loaded: Loaded) -> Callable[[], Library] | None:
        """Returns a function that loads the model's own library, against which the task is then checked."""
        return None

    def example_shapes(self, spec: ModelSpec) -> list[Shapes]:
        """Returns shapes at which to export a model that records none, when --task names this task."""
        return []

    def check_fits(self, config: Config, graph: Signature) -> None:
        """Raises UnknownTask if the graph does not take what the config prepares."""

    def fitted(self, known: Config | None, graph: SavedGraph, spec: ModelSpec) -> tuple[Config, list[str]]:
        """Returns the config with the user's settings applied, and any notes, which replace the importer's.

        `known` is from `recognise` or from a bundle. It is None if only --task names this task.
        """
        if known is None:
            raise UnknownTask("its files do not describe that task")
        self.check_fits(known, graph.signature)
        return known, []

    def with_labels(self, config: Config, names: tuple[str, ...], graph: SavedGraph) -> Config:
        """Renames the classes of a config that has `class_names`. Raises UnknownTask for a wrong count."""
        if (count := len(config.class_names or names)) != len(names):
            raise UnknownTask(f"the model has {count} classes")
        return config.with_class_names(names)

    def fold_preprocessing(self, config: Config, graph: SavedGraph) -> bool:
        """May put pre-processing into `graph.model`. If so it returns True, and `graph_feeds` must match."""
        return False

    def graph_feeds(self, config: Config, graph: Signature, feeds: Tensors) -> Tensors:
        """Returns what the model's own graph gets for the task's feeds."""
        return feeds

    def bucket(self, shapes: Shapes, graph: Signature, task_inputs: Sequence[TensorSpec]) -> Shapes:
        """Turns an entry of --input-shapes, which is for the model's own graph, into the task's shapes."""
        specs = {spec.name: spec for spec in graph.inputs}
        if shapes.keys() != specs.keys():
            listed = ", ".join(map(str, graph.inputs))
            raise SetupError(
                f"--input-shapes names {', '.join(map(repr, shapes))}, but the model takes {listed}"
            )
        for name, shape in shapes.items():
            if not specs[name].accepts(shape):
                raise SetupError(f"--input-shapes gives {list(shape)} for the input {specs[name]}")
        return {name: shapes[name] for name in specs}

    def examples(self, config: Config, buckets: Sequence[Shapes]) -> Sequence[Any]:
        """Returns synthetic instances to check builds on, typical ones first. Their answers must differ."""
        raise NotImplementedError

    def probes(
        self, config: Config, buckets: Sequence[Shapes], prepare: Callable[[Any], Tensors]
    ) -> list[Tensors]:
        return list(map(prepare, self.examples(config, buckets)))

    def with_answers(
        self, config: Config, model: "onnx.ModelProto", answers: Sequence[Tensors]
    ) -> tuple[Config, list[str]]:
        """Returns the config corrected from the reference's answers, and a note if that changes replies."""
        return config, []

    def with_cheaper_decoding(self, config: Config, samples: Sequence[Any]) -> Config:
        """Returns a config that prepares instances like these sooner but less exactly, if there is one.

        The compiler keeps it only if enough of the samples show that the answers hold.
        """
        return config
