"""How far a model's preparation has come, for whoever waits for it."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from msgspec import Struct


class Progress(Struct, frozen=True):
    step: str  # As in "downloading" or "compiling".
    subject: str = ""  # The file or the build.
    done: int = 0
    total: int | None = None


Listener = Callable[[Progress], None]
_LISTENER: ContextVar[Listener] = ContextVar("progress")


def report(progress: Progress) -> None:
    if listener := _LISTENER.get(None):
        listener(progress)


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """It hears this task, the threads of its `asyncio.to_thread` calls, and its `child.call_async` calls.

    It is called on the thread that reports, and must neither block nor raise.
    """
    token = _LISTENER.set(listener)
    try:
        yield
    finally:
        _LISTENER.reset(token)
