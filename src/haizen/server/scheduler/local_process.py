"""A worker's process on this machine."""

import asyncio
import contextlib
import os
import socket
import subprocess
from collections.abc import Sequence

from haizen.core.predictor import Launch
from haizen.core.settings import Limits
from haizen.host import cpu
from haizen.host.lifetime import be_nice, describe_exit, kill_group, python_command
from haizen.host.memory import HUGE_PAGES
from haizen.server.scheduler.channels import Output
from haizen.server.scheduler.worker import Spawned

_FLUSH_SECONDS = 0.5
_SEND_BUFFER_BYTES = 4 << 20  # The kernel may grant less.
# NumPy's BLAS would start a thread for each core, and no task needs them.
_FOR_BUNDLES = {"OPENBLAS_NUM_THREADS": "1"} | HUGE_PAGES


class LocalProcess:
    def __init__(self, launch: Launch, limits: Limits, niceness: int = 0) -> None:
        self._launch, self._limits, self._niceness = launch, limits, niceness
        self._process: asyncio.subprocess.Process | None = None
        self._output_pipe: asyncio.BaseTransport | None = None
        self.pid: int | None = None

    async def spawn(self, output: Output) -> Spawned:
        ours, theirs = [], []
        with contextlib.ExitStack() as their_ends, contextlib.ExitStack() as our_ends:
            for _ in range(self._launch.sockets):
                one, other = socket.socketpair()
                ours.append(our_ends.enter_context(one))
                theirs.append(their_ends.enter_context(other))
                one.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
            await self.spawn_on(theirs, output)
            our_ends.pop_all()
        return Spawned(self._launch, self._limits, ours)

    async def spawn_on(self, sockets: Sequence[socket.socket], output: Output) -> None:
        """Starts the process with copies of these sockets, whose other ends a front holds."""
        self._output, descriptors = output, [each.fileno() for each in sockets]
        reading, writing = os.pipe()
        try:
            self._output_pipe, _ = await asyncio.get_running_loop().connect_read_pipe(
                lambda: output, os.fdopen(reading, "rb", 0)
            )
            self._process = await asyncio.create_subprocess_exec(
                *python_command("haizen.runtime.worker", *map(str, descriptors)),
                stdin=subprocess.DEVNULL,
                stdout=writing,
                stderr=writing,
                pass_fds=descriptors,
                env=_environment(self._launch),
                # Only the front must get Ctrl-C, since it lets work in flight finish.
                start_new_session=True,
            )
        finally:
            os.close(writing)
        self.pid = self._process.pid
        be_nice(self.pid, self._niceness)

    async def exited(self) -> str:
        assert self._process
        return describe_exit(await self._process.wait())

    def ticks_used(self) -> int | None:
        return cpu.ticks_used_by(self.pid) if self.pid else None

    def is_stopped(self) -> bool:
        return bool(self.pid and cpu.is_stopped(self.pid))

    def kill(self) -> None:
        if self.pid:
            kill_group(self.pid)

    async def close(self) -> None:
        try:
            if self._process:
                await self._process.wait()
                await asyncio.wait([self._output.closed], timeout=_FLUSH_SECONDS)
        finally:
            if self._output_pipe:
                self._output_pipe.close()


def _environment(launch: Launch) -> dict[str, str]:
    defaults = {"PYTHONUNBUFFERED": "1"} | ({} if launch.is_user_code else _FOR_BUNDLES)
    variables: dict[str, str | None] = {**defaults, **os.environ, **launch.environment}
    if launch.packages:
        for name, folder in (("PYTHONPATH", launch.packages), ("PATH", f"{launch.packages}/bin")):
            variables[name] = os.pathsep.join(filter(None, (folder, variables.get(name))))
    return {name: value for name, value in variables.items() if value is not None}
