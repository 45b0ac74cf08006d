"""Start child processes that cannot outlive their parent. Standard library only."""

import contextlib
import ctypes
import os
import signal
import sys
import threading
import time

_PR_SET_PDEATHSIG = 1


def python_command(module: str, *arguments: str) -> list[str]:
    """Runs `module`, which must pass its first argument to `die_with`."""
    # -P keeps the working folder's files from shadowing our imports.
    return [sys.executable, "-P", "-m", module, str(os.getpid()), *arguments]


def die_with(parent: int) -> None:
    """On Linux this follows the parent's *thread*, so start children from one that lasts."""
    if sys.platform == "linux":
        # The kernel does it, so it works even if this process is stopped or stuck in native code.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    else:
        threading.Thread(target=_watch, args=(parent,), daemon=True).start()
    if os.getppid() != parent:
        os._exit(1)


def _watch(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def kill_group(leader: int) -> None:
    """Ends a child that was started in a session of its own, and whatever it started in turn."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def be_nice(leader: int, niceness: int) -> None:
    """For a child that has just started a session of its own, before it has threads."""
    if niceness:
        with contextlib.suppress(OSError):
            os.setpriority(os.PRIO_PGRP, leader, niceness)
        # Where Linux shares the CPU between sessions first, a process's own niceness counts for nothing.
        with contextlib.suppress(OSError), open(f"/proc/{leader}/autogroup", "w") as group:  # noqa: PTH123
            group.write(str(niceness))


def describe_exit(code: int) -> str:
    return f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
