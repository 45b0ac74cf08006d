"""Share the cores between a compile that times builds and the worker that answers meanwhile.

Each measurement has the cores to itself, so traffic cannot change which build is chosen. The processes take
turns through file locks, which need no messages and end with a process that is killed.
"""

import contextlib
import fcntl
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

# A server sets this for a compile whose model should answer early. It names the folder of the early bundle.
EARLY_FOLDER = "HAIZEN_EARLY_FOLDER"
# Lanes hold `cores` while they compute, and `wanted` while they wait too. A measurement closes `gate` first,
# or overlapping lanes could keep it from the cores for ever.
_LOCKS = ("gate.lock", "cores.lock", "wanted.lock")
_POLL_SECONDS = 0.005


def make_locks(folder: Path) -> None:
    for name in _LOCKS:
        (folder / name).touch()


@contextlib.contextmanager
def _locks_in(folder: Path) -> Iterator[list[int]]:
    """A lock belongs to an open file, so each thread opens its own."""
    with contextlib.ExitStack() as opened:
        yield [opened.enter_context((folder / name).open("rb", 0)).fileno() for name in _LOCKS]


def _takes(lock: int, kind: int) -> bool:
    try:
        fcntl.flock(lock, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextlib.contextmanager
def turn_to_measure() -> Iterator[None]:
    """Pauses any early answers for the block. If requests are waiting, they then get as long as it took."""
    with contextlib.ExitStack() as opened:
        try:
            gate, cores, wanted = opened.enter_context(_locks_in(Path(os.environ[EARLY_FOLDER])))
        except (KeyError, FileNotFoundError):
            gate = None
        if gate is None:
            yield
            return
        for lock in (gate, cores):
            fcntl.flock(lock, fcntl.LOCK_EX)
        started = time.monotonic()
        yield
        for lock in (cores, gate):
            fcntl.flock(lock, fcntl.LOCK_UN)
        end = 2 * time.monotonic() - started
        while time.monotonic() < end and not _takes(wanted, fcntl.LOCK_EX):
            time.sleep(_POLL_SECONDS)


@contextlib.contextmanager
def turns_to_answer(folder: Path) -> Iterator[Callable[[Callable[[], bool]], bool]]:
    """Yields a function to call before each piece of work, which lets a waiting measurement go first.

    That function returns True once the caller has the cores. It calls its argument while it waits, and
    returns False as soon as that does.
    """
    with _locks_in(folder) as (gate, cores, wanted):

        def wait_for_a_turn(is_wanted: Callable[[], bool]) -> bool:
            fcntl.flock(cores, fcntl.LOCK_UN)
            while is_wanted():
                if _takes(gate, fcntl.LOCK_SH):
                    fcntl.flock(cores, fcntl.LOCK_SH)
                    fcntl.flock(gate, fcntl.LOCK_UN)
                    return True
                time.sleep(_POLL_SECONDS)
            return False

        fcntl.flock(wanted, fcntl.LOCK_SH)
        yield wait_for_a_turn
