"""Finds the one function or method to serve, and checks its signature. Nothing here calls it."""

import collections.abc
import dataclasses
import enum
import inspect
import typing
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from haizen.core.errors import SetupError, one_line
from haizen.runtime.python.options import Options, options_of

LOADERS = ("load", "setup")
USUAL_NAMES = ("predict", "Model", "Predictor")
_STREAMS = (
    collections.abc.Iterator,
    collections.abc.AsyncIterator,
    collections.abc.Generator,
    collections.abc.AsyncGenerator,
)


@dataclass(frozen=True)
class Entry:
    label: str  # The name as the user would write it, such as Model.predict.
    target: Any  # A function, a class or an object.
    method: str | None
    options: Options
    parameters: list[inspect.Parameter]  # Their annotations are resolved, and are for one instance.
    answer: Any  # The hint of one answer, or of one chunk.
    is_async: bool
    streams: bool
    documentation: str


def find_entry(module: ModuleType, name: str) -> Entry:
    graphs = [
        key
        for key, value in vars(module).items()
        if type(value).__module__ == "haizen.runtime.pipelines.builder"
    ]
    if graphs and name in ("", *graphs):
        raise SetupError(
            f"to serve its pipeline, write `{name or graphs[0]} = haizen.Pipeline(` in it, word for word; "
            "to serve one of its functions, name that, as in FILE.py:NAME"
        )
    name = name or _only_candidate(module)
    if not hasattr(module, name):
        raise SetupError(
            f"it has no {name!r}; it defines: {', '.join(_candidates(module)) or 'nothing to serve'}"
        )
    target = getattr(module, name)
    if _is_function(target):
        return _entry(name, target, None, target, skip=0)
    cls = target if inspect.isclass(target) else type(target)
    method = _method_of(name, cls)
    if target is cls:
        _check_needs_nothing(name, cls)
    for loader in (loader for loader in LOADERS if loader != method and callable(getattr(cls, loader, None))):
        _check_needs_nothing(f"{name}.{loader}", getattr(cls, loader), _implicit_arguments(cls, loader))
    return _entry(f"{name}.{method}", target, method, getattr(cls, method), _implicit_arguments(cls, method))


def _is_function(value: Any) -> bool:
    return not inspect.isclass(value) and callable(value) and inspect.isroutine(inspect.unwrap(value))


def _implicit_arguments(cls: type, method: str) -> int:
    return int(not isinstance(inspect.getattr_static(cls, method), staticmethod | classmethod))


def _candidates(module: ModuleType) -> list[str]:
    return [
        name
        for name, value in vars(module).items()
        if name[0] != "_"
        and (_is_function(value) or (inspect.isclass(value) and not _is_data(value)))
        and (getattr(value, "__module__", None) == module.__name__ or name == "predict")
    ]


def _is_data(cls: type) -> bool:
    if hasattr(cls, "predict"):
        return False
    bases = {base.__name__ for base in cls.__mro__}
    is_record = dataclasses.is_dataclass(cls) or bool(bases & {"BaseModel", "Struct"})
    return is_record or issubclass(cls, enum.Enum | BaseException | tuple | dict) or not _methods(cls)


def _is_marked(value: Any) -> bool:
    return options_of(value, *getattr(value, "__dict__", {}).values()) is not None


def _only_candidate(module: ModuleType) -> str:
    names = _candidates(module)
    marked = [name for name in names if _is_marked(vars(module)[name])]
    usual = [name for name in names if name in USUAL_NAMES]
    predicting = [name for name in names if hasattr(vars(module)[name], "predict")]
    for group in (marked, usual, predicting, names):
        if len(group) == 1:
            return group[0]
    if not names:
        raise SetupError("it defines no function or class to serve")
    raise SetupError(
        f"it defines {', '.join(names)}; name one `predict`, or choose one, as in FILE.py:{names[0]}"
    )


def _methods(cls: type) -> list[str]:
    """Returns the public methods that the user's module defines, and not those of a library's base class."""
    own = [base for base in cls.__mro__ if base.__module__ == cls.__module__]
    names = dict.fromkeys(name for base in own for name in vars(base))
    public = [name for name in names if name == "__call__" or (name[0] != "_" and name not in LOADERS)]
    return [name for name in public if _is_function(getattr(cls, name))]


def _method_of(name: str, cls: type) -> str:
    methods = _methods(cls)
    marked = [method for method in methods if options_of(getattr(cls, method))]
    usual = (
        ["predict"] if callable(getattr(cls, "predict", None)) else [m for m in methods if m == "__call__"]
    )
    for group in (marked, usual, methods):
        if len(group) == 1:
            return group[0]
    found = f"it has {', '.join(methods)}" if methods else "it has none"
    raise SetupError(f"{name} must be a function, or have one public method or one named `predict`; {found}")


def _check_needs_nothing(label: str, function: Callable[..., Any], skip: int = 0) -> None:
    try:
        inspect.signature(function).bind(*[None] * skip)
    except TypeError as error:
        raise SetupError(f"{label}() must need no arguments, since haizen calls it: {error}") from None


def _entry(label: str, target: Any, method: str | None, function: Callable[..., Any], skip: int) -> Entry:
    options = options_of(function, target) or Options()
    parameters = list(inspect.signature(function).parameters.values())[skip:]
    if not parameters:
        raise SetupError(f"{label} must take the request as a parameter; it takes none")
    for parameter in parameters:
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise SetupError(f"{label} must name each of its parameters; it has {parameter}")
    plain = inspect.unwrap(function)
    try:
        hints = typing.get_type_hints(plain, include_extras=True)
    except Exception as error:
        raise SetupError(f"the type hints of {label} must resolve at run time: {one_line(error)}") from None
    parameters = [each.replace(annotation=hints.get(each.name, Any)) for each in parameters]

    answer = hints.get("return", Any)
    streams = inspect.isgeneratorfunction(plain) or inspect.isasyncgenfunction(plain)
    streams = streams or typing.get_origin(answer) in _STREAMS
    if options.batch_size:
        parameters = [_one_of_a_batch(label, parameters, streams)]
    if streams or options.batch_size:
        answer = (*typing.get_args(answer), Any)[0]
    is_async = inspect.iscoroutinefunction(plain) or inspect.isasyncgenfunction(plain)
    documentation = inspect.cleandoc(function.__doc__ or target.__doc__ or "")
    return Entry(label, target, method, options, parameters, answer, is_async, streams, documentation)


def _one_of_a_batch(label: str, parameters: list[inspect.Parameter], streams: bool) -> inspect.Parameter:
    rule = f"with a batch_size, {label} must"
    if streams:
        raise SetupError(f"{rule} return a list; a generator cannot be batched")
    if len(parameters) > 1:
        raise SetupError(f"{rule} take one parameter, a list; put {parameters[1].name!r} in a dataclass")
    hint = parameters[0].annotation
    if (typing.get_origin(hint) or hint) not in (list, collections.abc.Sequence, Any):
        raise SetupError(f"{rule} take a list, such as list[str]; it takes {inspect.formatannotation(hint)}")
    return parameters[0].replace(annotation=(*typing.get_args(hint), Any)[0])
