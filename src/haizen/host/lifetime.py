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
    """Returns the command that runs `module`, which must pass its first argument to `die_with`."""
    # -P keeps the working folder's files from shadowing our imports.
    return [sys.executable, "-P", "-m", module, str(os.getpid()), *arguments]


def die_with(parent: int) -> None:
    """Makes this process end when its parent does.

    Linux watches the parent's *thread*, so a parent must start children from a thread that lasts.
    """
    if sys.platform == "linux":
        # The kernel sends the signal, so it works even if this process is stopped or stuck in native code.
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
    """Lowers the priority of a child that leads its own session. Call it before the child has threads."""
    if niceness:
        with contextlib.suppress(OSError):
            os.setpriority(os.PRIO_PGRP, leader, niceness)
        # With autogroups, Linux divides the CPU between sessions first, so the session needs the niceness
        # too.
        with contextlib.suppress(OSError), open(f"/proc/{leader}/autogroup", "w") as group:  # noqa: PTH123
            group.write(str(niceness))


def describe_exit(code: int) -> str:
    return f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
