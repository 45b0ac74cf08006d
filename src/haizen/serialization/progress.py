"""Lets the reader or writer of a long body report progress, as a predictor does with `Call.is_wanted`."""

from collections.abc import Callable
from contextvars import ContextVar

from haizen.core.errors import Cancelled

IS_WANTED: ContextVar[Callable[[], bool] | None] = ContextVar("is_wanted", default=None)


def report_progress() -> None:
    """Call it between the pieces of long work. Outside a request it does nothing."""
    if (is_wanted := IS_WANTED.get()) and not is_wanted():
        raise Cancelled("the client left")
