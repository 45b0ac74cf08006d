"""Ask every task whether a model's files describe it."""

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


def recognise(files: ModelFiles, family: str | None, graph: "onnx.GraphProto | None" = None) -> TaskConfig:
    """Returns the config of the task that the files describe, or that of bare tensors if none does.

    Raises UnknownTask if several tasks take the files, or if one refuses them and no other takes them.
    """
    found, refusals = [], []
    for compiler in (TASKS[name].compiler() for name in TASKS.names()):
        try:
            config = compiler.recognise(files, graph) if compiler.family in (None, family) else None
            if config is not None:
                msgspec.convert(msgspec.to_builtins(config), type(config))
                found.append(config)
        except UnknownTask as reason:
            refusals.append(reason)
        except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
            raise SetupError(
                f"{files.source}: a config file has an unusable value: {one_line(error)}"
            ) from error
    if len(found) > 1:
        raise UnknownTask(f"its files describe several tasks: {', '.join(each.task_name for each in found)}")
    if refusals and not found:
        raise refusals[0]
    return found[0] if found else TensorsConfig()
