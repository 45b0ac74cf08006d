"""`haizen.Pipeline`: what a pipeline's YAML says, in Python."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from haizen.core.errors import SetupError


class Pipeline:
    """A graph of steps. `haizen serve FILE.py` serves the one that the file makes.

    `inputs`, `outputs` and each step's keywords are those of a pipeline's YAML file.
    """

    def __init__(
        self,
        inputs: Mapping[str, Any] | None = None,
        outputs: str | Mapping[str, str] | Sequence[str] | None = None,
    ) -> None:
        self._definition: dict[str, Any] = {"inputs": dict(inputs or {}), "outputs": outputs, "steps": {}}

    def step(
        self, name: str, source: str | os.PathLike[str] | Callable[..., Any] | None = None, **keys: Any
    ) -> "Pipeline":
        """`source` may also be a function or a class at the top level of a file. Calls can be chained."""
        if name in self._definition["steps"]:
            raise SetupError(f"two steps are named {name!r}")
        if source is not None:
            keys["source"] = _source_of(source, name) if callable(source) else source
        self._definition["steps"][name] = keys
        return self


def definition_of(pipeline: Pipeline) -> dict[str, Any]:
    return pipeline._definition


def _source_of(function: Callable[..., Any], step: str) -> str:
    """Returns the function's source as FILE:NAME, by which a worker imports it again."""
    module = inspect.getmodule(function)
    names = [name for name, value in vars(module).items() if value is function] if module else []
    if not names or not (file := getattr(module, "__file__", None)) or not file.endswith(".py"):
        raise SetupError(
            f"step {step!r} must be a function or a class with a name at the top level of a .py file; "
            f"got {function!r}"
        )
    return f"{file}:{names[0]}"
