"""A request's parameters, which arrive as text or as JSON values."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from haizen.core.errors import BadInput

_SWITCHES = {"true": True, "1": True, "": True, "false": False, "0": False}
Choice = TypeVar("Choice", bound=str)


def whole_number(parameters: Mapping[str, Any], name: str, least: int = 1) -> int | None:
    """Returns None if the parameter is absent or null."""
    if parameters.get(name) is None:
        return None
    given = str(parameters[name])
    if not (given.isascii() and given.isdigit() and len(given) < 10 and int(given) >= least):
        raise BadInput(f"{name} must be a whole number from {least}; got {given[:24]!r}")
    return int(given)


def top_k(parameters: Mapping[str, Any], default: int) -> int:
    return whole_number(parameters, "top_k") or default


def one_of(parameters: Mapping[str, Any], name: str, choices: Sequence[Choice]) -> Choice | None:
    """Returns None if the parameter is absent or null. `choices` are in lower case, and any case matches."""
    if parameters.get(name) is None:
        return None
    given = str(parameters[name])
    if given.lower() not in choices:
        raise BadInput(f"{name} must be one of {', '.join(choices)}; got {given[:24]!r}")
    return choices[choices.index(given.lower())]


def threshold(parameters: Mapping[str, Any], default: float) -> float:
    given = str(parameters.get("threshold", default))
    with contextlib.suppress(ValueError):
        if 0 <= float(given) <= 1:
            return float(given)
    raise BadInput(f"threshold must be a number from 0 to 1; got {given[:24]!r}")


def is_on(parameters: Mapping[str, Any], name: str, default: bool = False) -> bool:
    if parameters.get(name) is None:
        return default
    given = str(parameters[name])
    if given.lower() not in _SWITCHES:
        raise BadInput(f"{name} must be true or false; got {given[:24]!r}")
    return _SWITCHES[given.lower()]
