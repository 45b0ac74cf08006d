"""Running in the background: the pid file, detaching, and --stop."""

import contextlib
import fcntl
import os
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Self

from haizen.core.errors import SetupError
from haizen.host.json_log import json_log

_POLL_SECONDS = 0.05


def _path() -> Path:
    return Path(tempfile.gettempdir(), ".model_server.pid")


def _lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _pid_in(descriptor: int) -> int | None:
    text = os.pread(descriptor, 32, 0).strip()
    return int(text) if text.isdigit() and int(text) > 0 else None


def _refuse_if_the_originals(pid: int | None) -> None:
    """Refuses if the original TorchServe is running. It uses the same pid file, but does not lock it."""
    with contextlib.suppress(OSError):
        if b"org.pytorch.serve" in Path(f"/proc/{pid}/cmdline").read_bytes():
            raise SetupError(f"the original TorchServe is running, as process {pid}; run torchserve --stop")


class PidFile:
    """The server's pid file. It is locked while the server runs, so an unlocked one is stale."""

    def __enter__(self) -> Self:
        while True:
            self._descriptor = os.open(_path(), os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o644)
            if not _lock(self._descriptor):
                raise SetupError("TorchServe is already running; stop it with haizen torchserve --stop")
            # With no links, the file's last holder has just removed it.
            if os.fstat(self._descriptor).st_nlink:
                break
            os.close(self._descriptor)
        _refuse_if_the_originals(_pid_in(self._descriptor))
        self.claim()
        return self

    def claim(self) -> None:
        os.ftruncate(self._descriptor, 0)
        os.pwrite(self._descriptor, b"%d" % os.getpid(), 0)

    def __exit__(self, *exception: object) -> None:
        # The lock is released only when the process exits, which is what --stop waits for.
        _path().unlink(missing_ok=True)


def stop() -> bool:
    """Stops the server and waits for it to exit. Returns whether one was running."""
    try:
        descriptor = os.open(_path(), os.O_RDONLY | os.O_NOFOLLOW)
    except FileNotFoundError:
        return False
    if _lock(descriptor):
        _refuse_if_the_originals(_pid_in(descriptor))
        _path().unlink(missing_ok=True)
        return False
    signalled = None
    while not _lock(descriptor):
        # The pid is read again, since a starting server changes its pid when it detaches.
        if (pid := _pid_in(descriptor)) not in (None, signalled):
            signalled = pid
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)
        time.sleep(_POLL_SECONDS)
    return True


class Starter:
    """The command that started the server, and waits to hear that it is up."""

    def __init__(self, pipe: int) -> None:
        self._pipe = pipe

    def release(self, log: Path) -> None:
        """Lets the command exit. The server gives up the command's stdout and stderr first, so that a script
        which reads them sees their end.
        """
        sys.stdout.flush()
        if structured := json_log():
            structured.leave_the_terminal()
        else:
            with log.open("ab") as file:
                os.dup2(file.fileno(), 1)
                os.dup2(file.fileno(), 2)
        with contextlib.suppress(BrokenPipeError):
            os.write(self._pipe, b".")
        os.close(self._pipe)


def detach() -> Starter:
    """Forks, and returns in the child's new session. The parent exits on `release`, or if the child dies."""
    reading, writing = os.pipe()
    sys.stdout.flush()
    if server := os.fork():
        os.close(writing)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, frame: os.kill(server, signal.SIGTERM))
        is_up = bool(os.read(reading, 1))
        if not is_up:
            os.waitpid(server, 0)
        os._exit(0 if is_up else 1)
    os.close(reading)
    os.setsid()
    if structured := json_log():
        structured.catch_other_output()
    with Path(os.devnull).open("rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    return Starter(writing)
