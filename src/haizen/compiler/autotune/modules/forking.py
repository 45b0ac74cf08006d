"""Run a function in a copy of this process.

A copy has any module, even one that cannot be pickled, and the exporter may change it while the original
serves. It holds the original's locks as they were, though, so one that makes no progress is ended.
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
_BUSY_SECONDS = 0.02  # Of the CPU: more than waking to look costs in `_STUCK_SECONDS`.


def fork(work: Callable[[], str]) -> Callable[[], str]:
    """Returns at once, with a function that waits for the result. The work has the turn to compile."""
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
        # A new thread has none of the caller's modes, nor its pool of OpenMP threads, which were not copied.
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
    """They stay taken, so that whatever closes one later closes no file of ours."""
    numbers = [int(each.name) for each in Path("/proc/self/fd").iterdir()]
    nothing = os.open(os.devnull, os.O_RDWR)
    for number in set(numbers) - but - {nothing}:
        os.dup2(nothing, number)
