"""JSON objects that hold nothing but one input."""

from typing import Any


def unwrap(value: Any, keys: tuple[str, ...]) -> Any:
    """Returns an object's only member if its key is one of `keys`, and otherwise the value itself.

    An object with more members is not unwrapped, so that no field is silently ignored.
    """
    if isinstance(value, dict) and len(value) == 1 and (key := next(iter(value))) in keys:
        return value[key]
    return value
