"""Find the task of a model's files: the one that --task names, or else the one that they describe."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import msgspec

from haizen.artifacts.files import ModelFiles
from haizen.core.errors import SetupError, one_line
from haizen.tasks.base import TASKS
from haizen.tasks.config import TaskConfig
from haizen.tasks.config_files import UnknownTask
from haizen.tasks.tensors.config import TensorsConfig

if TYPE_CHECKING:
    import onnx

_Hook = Callable[[ModelFiles, "onnx.GraphProto | None"], TaskConfig | None]


def recognise(files: ModelFiles, family: str | None, graph: "onnx.GraphProto | None" = None) -> TaskConfig:
    """Returns the config of the model's task, or that of bare tensors if it has none.

    Raises UnknownTask if several tasks take the files, or if one refuses them and no other takes them. Raises
    a SetupError if --task names a task on text that the model cannot do.
    """
    if name := files.spec.task:
        compiler = TASKS[name].compiler()
        if compiler.family == "text":
            return _named_text_task(name, files, family, graph)
        if compiler.family in (None, family) and (config := _ask(compiler.recognise_as_named, files, graph)):
            return config
    # A named task that no file describes is fitted to the graph later.
    return _described_task(files, family, graph)


def _named_text_task(
    name: str, files: ModelFiles, family: str | None, graph: "onnx.GraphProto | None"
) -> TaskConfig:
    """Only the files can make a task on text, so a model is refused before the time is spent to export it."""
    try:
        if family == "image":
            raise UnknownTask("it takes pictures, not text")
        if family != "text":
            raise UnknownTask(
                "it has no tokenizer; give a folder that holds the model and its tokenizer.json"
            )
        if config := _ask(TASKS[name].compiler().recognise_as_named, files, graph):
            return config
        raise UnknownTask("its files do not describe that task")
    except UnknownTask as reason:
        raise SetupError(f"{files.source} cannot do the task {name}, because {reason}") from None


def _described_task(files: ModelFiles, family: str | None, graph: "onnx.GraphProto | None") -> TaskConfig:
    found, refusals = [], []
    for compiler in (TASKS[name].compiler() for name in TASKS.names()):
        try:
            if compiler.family in (None, family) and (config := _ask(compiler.recognise, files, graph)):
                found.append(config)
        except UnknownTask as reason:
            refusals.append(reason)
    if len(found) > 1:
        raise UnknownTask(f"its files describe several tasks: {', '.join(each.task_name for each in found)}")
    if refusals and not found:
        raise refusals[0]
    return found[0] if found else TensorsConfig()


def _ask(hook: _Hook, files: ModelFiles, graph: "onnx.GraphProto | None") -> TaskConfig | None:
    """Calls a task's hook, and checks that the values which it took from the files have the right types."""
    try:
        if (config := hook(files, graph)) is not None:
            msgspec.convert(msgspec.to_builtins(config), type(config))
    except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
        raise SetupError(f"{files.source}: a config file has an unusable value: {one_line(error)}") from error
    return config
