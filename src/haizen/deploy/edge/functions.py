"""The agent's side of a function: its files, its workers, and their memory."""

import asyncio
import contextlib
import dataclasses
import math
import re
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path

import psutil

from haizen.core import strict
from haizen.core.predictor import Launch
from haizen.core.settings import MB, Scaling
from haizen.deploy.edge.group import Function
from haizen.deploy.edge.unit import LIMITS, Unit
from haizen.host import child
from haizen.platforms.greengrass.messages import SOCKET_VARIABLE, Prepared, Wanted
from haizen.server.scheduler.deployment import Deployment
from haizen.server.scheduler.server import Server

_IDLE_SECONDS = 120
_WEIGH_SECONDS = 0.2


class FunctionUnit(Unit):
    def __init__(
        self,
        server: Server,
        name: str,
        function: Function,
        folder: Path,
        environment: Mapping[str, str],
        compile_lock: asyncio.Lock,
    ) -> None:
        """`folder` must be new. The function owns it, and it is deleted when the function stops."""
        limits = dataclasses.replace(
            LIMITS,
            hang_timeout=function.timeout,
            hang_setting="its timeout",
            timeout=max(LIMITS.timeout, 2 * function.timeout),
            load_timeout=math.inf if function.pinned else function.start_timeout,
        )
        super().__init__(server, name, limits, self._start_workers)
        self.function, self._folder, self._compile_lock = function, folder, compile_lock
        self.socket = server.scratch.new_path()
        self._environment = {**environment, **function.env, SOCKET_VARIABLE: str(self.socket)}
        self._prepared: Prepared | None = None

    async def prepare(self) -> Prepared:
        if not self._prepared:
            function = self.function
            wanted = Wanted(
                function.code, function.handler, function.models, function.volumes, str(self._folder)
            )
            async with self._compile_lock:  # The compiler times its builds, so only one may run at once.
                self._prepared = await child.call_async(
                    "prepare-greengrass", wanted, Prepared, self._environment
                )
        return self._prepared

    async def _start_workers(self, deployment: Deployment) -> None:
        function, prepared = self.function, await self.prepare()
        arguments = {"name": self.name, "prepared": strict.plain(prepared), "timeout": function.timeout}
        launch = Launch(
            "greengrass-function",
            arguments | {"is_binary": function.encoding == "binary", "memory_mb": function.memory_mb},
            is_user_code=True,
            packages=prepared.packages,
            environment={**self._environment, "PYTHONDONTWRITEBYTECODE": "1"},
        )
        scaling = Scaling(1, 1) if function.pinned else Scaling(0, function.instances, _IDLE_SECONDS)
        await self._server.start_workers(deployment, launch, scaling)

    async def hold_to_its_memory(self) -> None:
        while limit := self.function.memory_mb:
            await asyncio.sleep(_WEIGH_SECONDS)
            for replica in self.deployment.pool.replicas:
                if replica.pid and all(
                    _own_bytes(replica.pid, weigh) > limit * MB for weigh in (_at_most, _exactly)
                ):
                    replica.kill(f"used more than {limit:g} MB (its memory_mb)")

    async def stop(self) -> None:
        await super().stop()
        await asyncio.to_thread(shutil.rmtree, self._folder, True)


def _at_most(process: psutil.Process) -> int:
    memory = process.memory_info()
    return int(memory.rss - getattr(memory, "shared", 0))


def _exactly(process: psutil.Process) -> int:
    """Measures more slowly than `_at_most`, but counts pages that forked processes share only once."""
    with contextlib.suppress(OSError):
        if found := re.search(r"Pss_Anon: +(\d+)", Path(f"/proc/{process.pid}/smaps_rollup").read_text()):
            return 1024 * int(found[1])
    return _at_most(process)


def _own_bytes(pid: int, weigh: Callable[[psutil.Process], int]) -> int:
    """Returns the memory of a process and its descendants, other than the compiler. File-backed pages are
    left out, because the kernel can reclaim them.
    """
    total, unweighed = 0, [pid]
    while unweighed:
        with contextlib.suppress(psutil.Error, OSError):
            process = psutil.Process(unweighed.pop())
            if child.__name__ not in process.cmdline():
                total += weigh(process)
                # psutil's own `children` reads the state of every process on the machine.
                lists = Path(f"/proc/{process.pid}/task").glob("*/children")
                unweighed += [int(number) for file in lists for number in file.read_text().split()]
    return total
