"""Copies the buffers in an answer that the user's function may overwrite on its next call.

Only objects that something else still refers to are copied, so a fresh array costs nothing.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from haizen.modalities.foreign_types import is_instance_of

_SCALARS = frozenset((str, int, float, bool, bytes, type(None)))
# An unshared value has two references: its container's, and the argument of `sys.getrefcount`.
_ONLY_OURS = 2


def detach(answers: list[Any], position: int, given: Any) -> None:
    """Replaces shared buffers in `answers[position]` with copies, except those that came from `given`.

    Sharing is detected by reference counts, so the caller must hold no other reference to the answer.
    """
    if type(answers[position]) not in _SCALARS:
        _detach(answers, position, functools.cache(lambda: set(_owners_in(given))))


def _detach(holder: Any, key: Any, given: Callable[[], set[int]]) -> None:
    kind = type(holder[key])
    if kind in (list, tuple, dict):
        own = holder[key] = dict(holder[key]) if kind is dict else list(holder[key])
        for each in own if kind is dict else range(len(own)):
            if type(own[each]) not in _SCALARS:
                _detach(own, each, given)
        holder[key] = kind(own) if kind is tuple else own
    elif (
        (copy := _way_to_copy(holder[key]))
        and _is_held(holder, key)
        and id(_owner(holder[key])) not in given()
    ):
        holder[key] = getattr(holder[key], copy)()


def _way_to_copy(value: Any) -> str | None:
    if isinstance(value, np.ndarray | bytearray) or is_instance_of(value, "PIL.Image", "Image"):
        return "copy"
    return "clone" if is_instance_of(value, "torch", "Tensor") else None


def _is_held(holder: Any, key: Any) -> bool:
    if sys.getrefcount(holder[key]) > _ONLY_OURS:
        return True
    if not isinstance(holder[key], np.ndarray):
        # A tensor may be a view, and a read-only image may share an array's memory.
        return is_instance_of(holder[key], "torch", "Tensor") or bool(getattr(holder[key], "readonly", False))
    if holder[key].base is None or isinstance(holder[key].base, bytes):
        return False
    is_on_an_array = isinstance(holder[key].base, np.ndarray) and holder[key].base.base is None
    return not is_on_an_array or sys.getrefcount(holder[key].base) > _ONLY_OURS


def _owner(value: Any) -> Any:
    while isinstance(value, np.ndarray) and isinstance(value.base, np.ndarray):
        value = value.base
    return value


def _owners_in(value: Any) -> Iterator[int]:
    if type(value) in (list, tuple, dict):
        for each in value.values() if type(value) is dict else value:
            yield from _owners_in(each)
    elif type(value) not in _SCALARS:
        yield id(_owner(value))
