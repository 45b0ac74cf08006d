"""A request's parameters, which arrive as text or as JSON values."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from haizen.core.errors import BadInput
from haizen.modalities.text.modality import checked_text
from haizen.serialization.text import parse_json, preview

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


def top_k_up_to(parameters: Mapping[str, Any], default: int, most: int) -> int:
    if (count := top_k(parameters, default)) > most:
        raise BadInput(f"top_k must be at most {most}; got {count}")
    return count


def list_of_texts(parameters: Mapping[str, Any], name: str) -> list[str] | None:
    """Reads a list, or text that is a list in JSON or has commas. Returns None if the parameter is absent."""
    given = parameters.get(name)
    if isinstance(given, str):
        is_json = given.replace(" ", "").startswith(('["', "[]"))  # A token such as [UNK] is no JSON.
        parts = filter(None, given.split(",")) if given != "," else [given]
        try:
            given = parse_json(given.encode(errors="replace")) if is_json else list(parts)
        except BadInput as error:
            raise BadInput(f"{name} must be a list of strings, and is {error}") from None
    if given is None:
        return None
    if isinstance(given, list | tuple) and all(isinstance(each, str) for each in given):
        return [checked_text(each, name, may_be_empty=True) for each in given]
    raise BadInput(f"{name} must be a list of strings; got {preview(given)}")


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
