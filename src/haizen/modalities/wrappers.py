"""JSON objects that hold nothing but one input."""

from typing import Any


def unwrap(value: Any, keys: tuple[str, ...]) -> Any:
    """The member of an object that has one of `keys` and nothing else, so that no field is ignored."""
    if isinstance(value, dict) and len(value) == 1 and (key := next(iter(value))) in keys:
        return value[key]
    return value
