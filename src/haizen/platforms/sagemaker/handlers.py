"""Recognise a handler's script without running it."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from haizen.serialization.text import searchable_text

TOOLKIT_HOOKS = {"model_fn", "transform_fn", "input_fn", "predict_fn", "output_fn"}
TENSORFLOW_HOOKS = {"handler", "input_handler", "output_handler"}
_DEFINED = re.compile(r"^def (\w+)|^from \S+ import (\([^)]*\)|.*)", re.MULTILINE)


def program(env: Mapping[str, str] = os.environ) -> str:
    return (env.get("SAGEMAKER_PROGRAM") or "inference").removesuffix(".py") + ".py"


def hooks_in(path: Path) -> set[str]:
    """Returns the hooks that a script defines or imports by name."""
    found = _DEFINED.findall(searchable_text(path.read_bytes())) if path.is_file() else []
    names = {name for defined, imported in found for name in re.findall(r"\w+", defined + imported)}
    return names & (TOOLKIT_HOOKS | TENSORFLOW_HOOKS)
