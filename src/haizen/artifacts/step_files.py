"""The files that a pipeline's steps name, found without running anything."""

import ast
import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from haizen.artifacts.kinds import PIPELINE, PIPELINE_FILE, kind_of
from haizen.artifacts.relative import file_in, is_a_file_setting
from haizen.core.errors import BadInput
from haizen.core.model_spec import PATH_KEYS
from haizen.serialization.yaml_text import parse_yaml

_KEYS = (*PATH_KEYS, "script", "python_code_path", "model_loading_path")


def paths_of_steps(source: str, seen: set[Path] | None = None) -> Iterator[Path]:
    """Yields a pipeline's file and the paths that it names, including those of nested pipelines."""
    if kind_of(source) is not PIPELINE:
        return
    file, seen = Path(file_in(source)).expanduser().absolute(), seen or set()
    file = file / PIPELINE_FILE if file.is_dir() else file
    if file.resolve() in seen:
        return
    seen.add(file.resolve())
    yield file
    with contextlib.suppress(
        OSError, ValueError, SyntaxError, BadInput, LookupError, TypeError, AttributeError
    ):
        for given in list(_named_in(file)):
            named = file.parent / os.path.expanduser(given)  # noqa: PTH111 (it never raises)
            path = Path(file_in(str(named)))
            if os.path.exists(path) and not file.resolve().is_relative_to(path.resolve()):  # noqa: PTH110
                yield path
                yield from paths_of_steps(str(named), seen)


def _named_in(file: Path) -> Iterator[str]:
    if file.suffix == ".py":
        for call in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(call, ast.Call) and getattr(call.func, "attr", "") == "step":
                for given in (*call.args[1:], *(each.value for each in call.keywords if each.arg in _KEYS)):
                    constants = (each.value for each in ast.walk(given) if isinstance(each, ast.Constant))
                    yield from (each for each in constants if isinstance(each, str))
    elif file.suffix.lower() != ".war":
        for step in parse_yaml(file.read_bytes(), file.name)["steps"].values():
            paths = {key: step[key] for key in _KEYS if isinstance(step.get(key), str)}
            yield from (each for key, each in paths.items() if is_a_file_setting(key, each))
