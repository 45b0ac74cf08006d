"""What an importer gives the compiler."""

import importlib.util
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

from haizen.artifacts.files import ModelFiles
from haizen.core.errors import BadInput, MissingExtra, SetupError, one_line
from haizen.core.tensors import Array, Shapes, Tensors
from haizen.serialization.text import parse_json, preview
from haizen.tasks.config import Classes, TaskConfig, TensorsConfig

if TYPE_CHECKING:
    import onnx

    from haizen.compiler.tensorflow.formats import TensorFlowSource

Config = TypeVar("Config", bound=TaskConfig)


@dataclass(frozen=True)
class Library:
    """A model's own library, from a text or an image file. The compiler checks the task against it."""

    name: str
    inputs: Callable[[Any], Tensors]  # What it gives the graph.
    # An embedding, or a classifier's scores from best to worst. None if the library cannot run the model.
    answer: Callable[[Any], Array] | None = None


@dataclass(frozen=True)
class Imported:
    graph: "onnx.ModelProto"
    task: TaskConfig = TensorsConfig()  # noqa: RUF009 (frozen)
    tokenizer: str | None = None  # The text of a tokenizer.json.
    # The model in its own framework. The exported graph is checked against it.
    original: Callable[[Tensors], Sequence[Any]] | None = None
    notes: tuple[str, ...] = ()
    framework: str = "PyTorch"  # Of `original`.
    library: Callable[[], Library] | None = None  # Loads it.
    classes: Classes | None = None  # Of an image classifier whose pre-processing is unknown.
    is_shape_guessed: bool = False


@dataclass(frozen=True)
class Recipe:
    """Made at every start to look up the cache, so all heavy work and imports wait for `convert`."""

    files: Sequence[Path]  # Every file that the result depends on.
    convert: Callable[[Sequence[Shapes]], "Imported | TensorFlowSource"]  # Takes the user's --input-shapes.
    depends_on: tuple[str, ...] = ()  # Anything else that the result does.


class UnknownTask(Exception):
    """The graph can be served, but its pre- or post-processing is not one that we reproduce."""


class UnknownPreprocessing(UnknownTask):
    """An image classifier's classes are known, so --preprocess can supply the rest."""

    def __init__(self, reason: UnknownTask, classes: Classes) -> None:
        super().__init__(f"{reason}; --preprocess can say how its photos are prepared")
        self.classes = classes


def without_a_task(imported: Imported, reason: UnknownTask) -> Imported:
    classes = reason.classes if isinstance(reason, UnknownPreprocessing) else None
    return replace(imported, notes=as_bare_tensors(reason), classes=classes)


def as_bare_tensors(reason: UnknownTask) -> tuple[str, ...]:
    return (f"Served as bare tensors, because {reason}.",)


def check_keys(
    file: str, config: Mapping[str, Any], known: Collection[str], only: Mapping[str, Any] = {}
) -> None:
    """Refuses any setting that might change an answer without being honoured.

    `known` are those that the caller honours, or that change no answer. A key in `only` is reproduced just
    with the value there, or when it is null or empty.
    """
    for key, value in config.items():
        if key in only:
            if value != only[key] and value not in (None, {}, []):
                raise UnknownTask(f"its {file} sets `{key}` to {preview(value)}, which is not supported")
        elif key not in known:
            raise UnknownTask(f"its {file} has the unknown setting {preview(key)}")


def guess_note(shape: Sequence[int]) -> str:
    return f"The input shape {list(shape)} is a guess; --input-shapes sets another."


def varying_axes(buckets: Sequence[Shapes], name: str) -> list[int]:
    """Those of an input on which the buckets differ."""
    sizes = zip(*(shapes[name] for shapes in buckets), strict=True)
    return [axis for axis, each in enumerate(sizes) if len(set(each)) > 1]


def read_config(files: ModelFiles, name: str) -> Any:
    """A JSON file of the model's, or an empty object if there is none."""
    if name not in files.names:
        return {}
    try:
        config = parse_json(files.path(name).read_bytes())
    except BadInput as error:
        raise SetupError(f"{files.source}: {name} is {error}") from error
    if not isinstance(config, list if name == "modules.json" else dict):
        raise SetupError(f"{files.source}: {name} does not hold a model's settings")
    return config


def validated(read: Callable[[ModelFiles], Config]) -> Callable[[ModelFiles], Config]:
    """For a reader of config files: a value of the wrong type becomes an error that names the source."""

    def read_and_validate(files: ModelFiles) -> Config:
        try:
            config = read(files)
            msgspec.convert(msgspec.to_builtins(config), type(config))
        except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
            raise SetupError(
                f"{files.source}: a config file has an unusable value: {one_line(error)}"
            ) from error
        return config

    return read_and_validate


def is_installed(*modules: str) -> bool:
    return all(map(importlib.util.find_spec, modules))


def has_torch(*also: str) -> bool:
    return is_installed("torch", "onnxscript", *also)


def require_torch(needed_for: str, *also: str) -> None:
    if not has_torch(*also):
        raise MissingExtra(needed_for, "torch")
