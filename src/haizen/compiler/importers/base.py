"""What an importer gives the compiler."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from haizen.compiler.importers.labels import Labels
from haizen.core.errors import MissingExtra
from haizen.core.tensors import Shapes, Tensors
from haizen.runtime.rows.formats import Format
from haizen.tasks.common.classes.config import Classes
from haizen.tasks.common.classes.recognition import UnknownPreprocessing
from haizen.tasks.config import TaskConfig
from haizen.tasks.config_files import UnknownTask, is_installed
from haizen.tasks.library import Library
from haizen.tasks.tensors.config import TensorsConfig

if TYPE_CHECKING:
    import onnx


TensorFlowFormat = Literal["SavedModel", "frozen graph", "Keras model", "TFLite model"]


@dataclass(frozen=True)
class Imported:
    graph: "onnx.ModelProto"
    task: TaskConfig = TensorsConfig()  # noqa: RUF009 (frozen)
    tokenizer: str | None = None  # The text of a tokenizer.json.
    # The model in its own framework. The exported graph is checked against it.
    original: Callable[[Tensors], Sequence[Any]] | None = None
    notes: tuple[str, ...] = ()
    framework: str = "PyTorch"  # The framework of `original`.
    library: Callable[[], Library] | None = None  # Loads the model's own library, to check the task against.
    classes: Classes | None = None  # Set for an image classifier whose pre-processing is unknown.
    labels: Labels | None = None  # Names for the classes of whichever task the model is given.
    is_shape_guessed: bool = False
    why_no_task: str = ""  # Set if a task refused the model's files.
    task_files: Mapping[str, bytes] = field(default_factory=dict)  # The contents of `task.own_files`.


@dataclass(frozen=True)
class TensorFlowSource:
    format: TensorFlowFormat
    root: Path
    names: tuple[str, ...]  # The first file holds the graph.


@dataclass(frozen=True)
class RowsSource:
    path: Path
    format: Format
    column_names: tuple[str, ...] = ()  # These come from beside the model, and apply if it has none.


Source = Imported | TensorFlowSource | RowsSource  # Each has its own compile strategy.


@dataclass(frozen=True)
class Recipe:
    """How to import a model, and what the result depends on.

    A recipe is made at every start to look up the cache, so all heavy work and imports must wait for
    `convert`.
    """

    files: Sequence[Path]  # Every file that the result depends on.
    convert: Callable[[Sequence[Shapes]], Source]  # Takes the user's --input-shapes.
    depends_on: tuple[str, ...] = ()  # Anything else that the result depends on.


def without_a_task(imported: Imported, reason: UnknownTask) -> Imported:
    classes = reason.classes if isinstance(reason, UnknownPreprocessing) else None
    return replace(imported, notes=as_bare_tensors(reason), classes=classes, why_no_task=str(reason))


def as_bare_tensors(reason: UnknownTask) -> tuple[str, ...]:
    return (f"Served as bare tensors, because {reason}.",)


def guess_note(shape: Sequence[int]) -> str:
    return f"The input shape {list(shape)} is a guess; --input-shapes sets another."


def varying_axes(buckets: Sequence[Shapes], name: str) -> list[int]:
    """Returns the axes of an input on which the buckets differ."""
    sizes = zip(*(shapes[name] for shapes in buckets), strict=True)
    return [axis for axis, each in enumerate(sizes) if len(set(each)) > 1]


def has_torch(*also: str) -> bool:
    return is_installed("torch", "onnxscript", *also)


def require_torch(needed_for: str, *also: str) -> None:
    if not has_torch(*also):
        raise MissingExtra(needed_for, "torch")
