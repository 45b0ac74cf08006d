"""Runs a function in a forked copy of this process.

The child inherits every module, even one that cannot be pickled, and the exporter may change it while the
parent keeps serving. The child also inherits held locks, so it is killed if it stops making progress.
"""

import contextlib
import os
import signal
import threading
import time
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from haizen.compiler.autotune import build_cache
from haizen.compiler.autotune.compile_job import lower_the_priority
from haizen.core.errors import SetupError
from haizen.host.child import explain
from haizen.host.lifetime import describe_exit
from haizen.host.memory import collect_garbage_rarely
from haizen.host.quiet import debugging

_STUCK_SECONDS = 120
# This much CPU time counts as progress. It is more than the watchdog itself uses in `_STUCK_SECONDS`.
_BUSY_SECONDS = 0.02


def fork(work: Callable[[], str]) -> Callable[[], str]:
    """Starts `work` in a child process, and returns a function that waits for its result.

    The child holds the machine's compile lock while it works.
    """
    reading, writing = os.pipe()
    parent = os.getpid()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        copy = os.fork()
    if not copy:
        _as_the_copy(work, writing, parent)
    os.close(writing)

    def result() -> str:
        with os.fdopen(reading, "rb") as pipe:
            reply = os.fsdecode(pipe.readline()).strip()
        code = 0
        with contextlib.suppress(ChildProcessError):  # The handler may reap children itself.
            code = os.waitstatus_to_exitcode(os.waitpid(copy, 0)[1])
        if not reply.startswith("+"):
            raise SetupError(reply[1:] or f"the process that exports it {describe_exit(code)}")
        return reply[1:]

    return result


def _as_the_copy(work: Callable[[], str], reply: int, parent: int) -> NoReturn:
    try:
        lower_the_priority()
        collect_garbage_rarely()
        _let_go_of_descriptors(but={reply, *((1, 2) if debugging() else ())})
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        # The work runs on a new thread, which has none of the caller's PyTorch modes. It also gets a new
        # OpenMP pool, since the caller's did not survive the fork.
        has_the_turn = threading.Event()
        thread = threading.Thread(target=_work, args=(work, reply, has_the_turn), daemon=True)
        thread.start()
        used = 0.0
        while thread.is_alive() and os.getppid() == parent:
            if not has_the_turn.is_set() or time.process_time() - used > _BUSY_SECONDS:
                used = time.process_time()
                signal.alarm(_STUCK_SECONDS)
            thread.join(1)
    finally:
        os._exit(0)


def _work(work: Callable[[], str], reply: int, has_the_turn: threading.Event) -> None:
    try:
        with build_cache.turn_to_compile():
            has_the_turn.set()
            outcome = f"+{work()}"
    except BaseException as error:
        traceback.print_exc()
        outcome = f"-{explain(error) if isinstance(error, Exception) else repr(error)}"
    os.write(reply, os.fsencode(f"{outcome}\n"))


def _let_go_of_descriptors(but: set[int]) -> None:
    """Points the inherited descriptors at /dev/null.

    They are not closed, because an inherited object that later closes its number could then close a file of
    ours.
    """
    numbers = [int(each.name) for each in Path("/proc/self/fd").iterdir()]
    nothing = os.open(os.devnull, os.O_RDWR)
    for number in set(numbers) - but - {nothing}:
        os.dup2(nothing, number)
