"""Find the handler that `module[.py][:function]` names, and initialise it."""

import importlib
import importlib.util
import inspect
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from haizen.core.errors import MissingExtra, SetupError
from haizen.platforms.torchserve.worker.context import Context
from haizen.runtime.python.importing import import_file

_BUILT_IN = ("base_handler", "image_classifier", "image_segmenter", "object_detector", "vision_handler")

Handle = Callable[[Any, Context], Any]


def load_handler(handler: str, folder: Path, context: Context, settle: Callable[[Any], Any]) -> Handle:
    """Imports and initialises a handler. `settle` must wait for a result that is a coroutine."""
    module_name, _, attribute = handler.partition(":")
    try:
        module = _import(module_name, folder)
    except ModuleNotFoundError as error:
        if str(error.name).startswith("ts."):
            error.msg += "; haizen has only the parts of ts that docs/migrate/torchserve.md lists"
        raise
    target = getattr(module, attribute or "handle", None)
    if target is None and attribute:
        raise SetupError(f"its handler {module_name} has no {attribute!r}")
    if target is not None and not inspect.isclass(target):
        settle(target(None, context))
        return target  # type: ignore[no-any-return]
    instance = (target or _handler_class(module))()
    if hasattr(instance, "initialize"):
        settle(instance.initialize(context))
    return instance.handle  # type: ignore[no-any-return]


def is_built_in(handler: str, folder: Path) -> bool:
    stem = handler.removesuffix(".py")
    return stem in _BUILT_IN and not _file_of(stem, folder)


def _file_of(stem: str, folder: Path) -> Path | None:
    return next(filter(Path.is_file, (folder / f"{Path(stem).name}.py", folder / f"{stem}.py")), None)


def _import(name: str, folder: Path) -> ModuleType:
    stem = name.removesuffix(".py")
    if path := _file_of(stem, folder):
        return import_file(path)
    if stem in _BUILT_IN:
        if not all(map(importlib.util.find_spec, ("torch", "torchvision"))):
            raise MissingExtra(f"the handler {stem}", "torch")
        return importlib.import_module(f"ts.torch_handler.{stem}")
    if stem == "text_classifier":
        raise SetupError("haizen has no text_classifier, which needs torchtext; put a handler in the archive")
    try:
        return importlib.import_module(stem)
    except ModuleNotFoundError as error:
        if not f"{stem}.".startswith(f"{error.name}."):
            raise
        raise SetupError(
            f"its handler, {name}, is not in the archive, nor one of: {', '.join(_BUILT_IN)}"
        ) from None


def _handler_class(module: ModuleType) -> type:
    """Finds the class that has `handle` and that no other extends. The others are taken as helpers."""
    own = {
        each for each in vars(module).values() if inspect.isclass(each) and each.__module__ == module.__name__
    }
    handling = [each for each in own if callable(getattr(each, "handle", None))]
    final = [each for each in handling if not any(each in other.__mro__[1:] for other in handling)]
    for group in (final, [each for each in final if hasattr(each, "initialize")]):
        if len(group) == 1:
            return group[0]
    file = Path(module.__file__ or module.__name__).name
    if not final:
        raise SetupError(f"{file} must define a function `handle`, or a class with a method `handle`")
    names = sorted(each.__name__ for each in final)
    raise SetupError(f"{file} defines the handlers {' and '.join(names)}; name one, as in {file}:{names[0]}")
