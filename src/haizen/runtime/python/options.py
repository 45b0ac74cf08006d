"""`@haizen.options`: what a served function or class opts in to."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from haizen.core.errors import SetupError
from haizen.core.settings import MAX_CONCURRENCY, MAX_INSTANCES

T = TypeVar("T")
_ATTRIBUTE = "__haizen_options__"


@dataclass(frozen=True)
class Options:
    batch_size: int | None = None
    batch_delay: float = 0.0
    concurrency: int | None = None
    retry: bool = True


def options(
    *,
    batch_size: int | None = None,
    batch_delay: float = 0.0,
    concurrency: int | None = None,
    retry: bool = True,
) -> Callable[[T], T]:
    """Marks a function, a class or its method. The thing itself is unchanged, and can be called as before.

    batch_size: it takes a list of up to this many inputs, and returns a list as long.
    batch_delay: seconds that a request may wait for others to fill its batch.
    concurrency: calls that may run at once in one worker. Above 1, the code must be thread-safe.
    retry: whether a request may run again after its worker died.
    """
    for name, value, most in (
        ("batch_size", batch_size, MAX_INSTANCES),
        ("concurrency", concurrency, MAX_CONCURRENCY),
    ):
        if value is not None and (type(value) is not int or not 1 <= value <= most):
            raise SetupError(f"haizen.options: {name} must be a whole number from 1 to {most}; got {value!r}")
    if not isinstance(batch_delay, int | float) or not 0 <= batch_delay <= 60:
        raise SetupError(f"haizen.options: batch_delay must be from 0 to 60 seconds; got {batch_delay!r}")
    if batch_delay and not batch_size:
        raise SetupError("haizen.options: batch_delay needs a batch_size")

    def mark(target: T) -> T:
        setattr(target, _ATTRIBUTE, Options(batch_size, float(batch_delay), concurrency, bool(retry)))
        return target

    return mark


def options_of(*targets: Any) -> Options | None:
    marks = (getattr(target, _ATTRIBUTE, None) for target in targets)
    return next((mark for mark in marks if isinstance(mark, Options)), None)
