"""How far a model's preparation has come, for whoever waits for it."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from msgspec import Struct


class Progress(Struct, frozen=True):
    step: str  # As in "downloading" or "compiling".
    subject: str = ""  # The file or the build that the step is working on.
    done: int = 0
    total: int | None = None


# A compile reports these when it has written its early bundle, and when that may answer.
EARLY_WRITTEN, EARLY_APPROVED = Progress("early", "written"), Progress("early", "approved")

Listener = Callable[[Progress], None]
_LISTENER: ContextVar[Listener] = ContextVar("progress")


def report(progress: Progress) -> None:
    if listener := _LISTENER.get(None):
        listener(progress)


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Calls `listener` with each progress report until the block ends.

    It gets the reports of this task, including those from its `asyncio.to_thread` and `child.call_async`
    calls. It runs on the thread that reports, and must neither block nor raise.
    """
    token = _LISTENER.set(listener)
    try:
        yield
    finally:
        _LISTENER.reset(token)
