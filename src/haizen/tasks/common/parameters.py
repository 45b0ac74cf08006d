"""A request's parameters, which arrive as text or as JSON values."""

import contextlib
from collections.abc import Mapping
from typing import Any

from haizen.core.errors import BadInput

_SWITCHES = {"true": True, "1": True, "": True, "false": False, "0": False}


def top_k(parameters: Mapping[str, Any], default: int) -> int:
    given = str(parameters.get("top_k", default))
    if not (given.isascii() and given.isdigit() and len(given) < 10 and int(given)):
        raise BadInput(f"top_k must be a whole number from 1; got {given[:24]!r}")
    return int(given)


def threshold(parameters: Mapping[str, Any], default: float) -> float:
    given = str(parameters.get("threshold", default))
    with contextlib.suppress(ValueError):
        if 0 <= float(given) <= 1:
            return float(given)
    raise BadInput(f"threshold must be a number from 0 to 1; got {given[:24]!r}")


def is_on(parameters: Mapping[str, Any], name: str) -> bool:
    given = str(parameters.get(name, False))
    if given.lower() not in _SWITCHES:
        raise BadInput(f"{name} must be true or false; got {given[:24]!r}")
    return _SWITCHES[given.lower()]
