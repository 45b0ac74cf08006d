"""The front's end of a process that is joined to Ray."""

import asyncio
import importlib.util
from collections.abc import Callable
from typing import Any

from haizen.core.errors import MissingExtra, SetupError
from haizen.deploy.ray import messages
from haizen.host.lifetime import describe_exit, kill_group
from haizen.host.quiet import debugging
from haizen.server.scheduler.channels import Channel
from haizen.server.scheduler.subprocesses import start_subprocess

_LEAVING_SECONDS = 15


def require_ray() -> None:
    if not importlib.util.find_spec("ray"):
        raise MissingExtra("--ray", "ray")


class Driver:
    """A subprocess that joins Ray. Its first message says whether it joined; the rest go to `on_message`."""

    def __init__(self, on_message: Callable[[Any], None]) -> None:
        self._on_message = on_message
        self._joined: asyncio.Future[tuple[str, str]] = asyncio.get_running_loop().create_future()
        self._process: asyncio.subprocess.Process | None = None
        self.channel: Channel

    async def start(self, module: str, address: str) -> None:
        is_quiet = not debugging()  # Ray writes its own log files.
        self._process, self.channel = await start_subprocess(module, self._take, [address], is_quiet)
        self.ended = asyncio.create_task(self._end(self._process))
        try:
            await asyncio.wait([self._joined, self.ended], return_when=asyncio.FIRST_COMPLETED)  # type: ignore[type-var]
            if not self._joined.done():
                raise SetupError(f"cannot join Ray at {address}: {self.ended.result()}")
            if self._joined.result()[0] == messages.FAILED:
                raise SetupError(self._joined.result()[1])
        except BaseException:
            await self.stop(patience=1)
            raise

    def _take(self, message: Any) -> None:
        (self._on_message if self._joined.done() else self._joined.set_result)(message)

    async def _end(self, process: asyncio.subprocess.Process) -> str:
        code = await process.wait()
        kill_group(process.pid)  # This ends any Ray processes that the driver started.
        await self.channel.closed.wait()
        return f"the process that talks to Ray {describe_exit(code)} (HAIZEN_DEBUG=1 shows what it says)"

    async def stop(self, patience: float = _LEAVING_SECONDS) -> None:
        if self._process and not self.ended.done():
            self.channel.transport.abort()
            try:
                await asyncio.wait([self.ended], timeout=patience)
            finally:
                if not self.ended.done():
                    kill_group(self._process.pid)
            await self.ended
