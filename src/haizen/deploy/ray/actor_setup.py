"""The setup that each of haizen's Ray actors does first on its node."""

import asyncio
import math
import os
import re
import sys
import threading
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, TypeVar

import ray
import uvloop

from haizen.core.errors import SetupError
from haizen.core.version import __version__
from haizen.host import cpu
from haizen.server.scheduler.channels import Output

T = TypeVar("T")
_RAYS_OWN_MARK = re.compile(r":\w+:")  # Ray prints such marks, as in ":actor_name:", for its log monitor.


class ActorSetup:
    """Runs an event loop on a long-lived thread, since a worker dies with the thread that started it."""

    def __init__(self, version: str, resources: Mapping[str, float], on_line: Callable[[str], None]) -> None:
        """`on_line` gets each line of this process's stderr, such as the compiler's report."""
        if version != __version__:
            raise SetupError(f"a node has haizen {__version__}, and the front has {version}; they must match")
        os.environ.pop("RAY_AUTH_TOKEN", None)  # Ray has read the token, and no model needs it.
        if "CPU" in resources:
            os.environ[cpu.RESERVED_CORES] = str(max(1, math.floor(resources["CPU"])))
        else:
            os.environ.pop("OMP_NUM_THREADS", None)  # Ray sets this, leaving a handler one core.
        if "GPU" not in resources:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""  # GPUs are only for actors that reserve them.
        self._loop = uvloop.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self.host: str = ray.util.get_node_ip_address()
        self.run(self._listen(on_line))

    async def _listen(self, on_line: Callable[[str], None]) -> None:
        reading, writing = os.pipe()
        os.dup2(writing, 2)
        sys.stderr = os.fdopen(writing, "w", buffering=1, errors="backslashreplace")

        def pass_on(line: str, request_ids: list[str]) -> None:
            if not _RAYS_OWN_MARK.match(line):
                on_line(f"on {self.host}: {line.removeprefix('haizen: ')}")

        output = Output(pass_on)
        await self._loop.connect_read_pipe(lambda: output, os.fdopen(reading, "rb", 0))

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()
