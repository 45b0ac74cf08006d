"""What an importer gives the compiler."""

import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

from haizen.codecs.text import parse_json
from haizen.core.errors import BadInput, MissingExtra, SetupError, one_line
from haizen.core.tensors import Shapes, Tensors
from haizen.sources.files import ModelFiles
from haizen.tasks.config import TaskConfig, TensorsConfig

if TYPE_CHECKING:
    import onnx

    from haizen.compiler.tensorflow.formats import TensorFlowSource

Config = TypeVar("Config", bound=TaskConfig)


@dataclass(frozen=True)
class Imported:
    graph: "onnx.ModelProto"
    task: TaskConfig = TensorsConfig()  # noqa: RUF009 (frozen)
    tokenizer: str | None = None  # The text of a tokenizer.json.
    # The model in its own framework. The exported graph is checked against it.
    original: Callable[[Tensors], Sequence[Any]] | None = None
    notes: tuple[str, ...] = ()
    framework: str = "PyTorch"  # Of `original`.


@dataclass(frozen=True)
class Recipe:
    """Made at every start to look up the cache, so all heavy work and imports wait for `convert`."""

    files: Sequence[Path]  # Every file that the result depends on.
    convert: Callable[[Sequence[Shapes]], "Imported | TensorFlowSource"]  # Takes the user's --input-shapes.
    depends_on: tuple[str, ...] = ()  # Anything else that the result does.


class UnknownTask(Exception):
    """The graph can be served, but its pre- or post-processing is not one that we reproduce."""


def as_bare_tensors(reason: UnknownTask) -> tuple[str, ...]:
    return (f"Served as bare tensors, because {reason}.",)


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


def has_torch(*also: str) -> bool:
    return all(importlib.util.find_spec(name) for name in ("torch", "onnxscript", *also))


def require_torch(needed_for: str, *also: str) -> None:
    if not has_torch(*also):
        raise MissingExtra(needed_for, "torch")
