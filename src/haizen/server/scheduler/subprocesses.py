"""Start a subprocess that works for the front, such as a batch job's, with a channel to it."""

import asyncio
import socket
import subprocess
from collections.abc import Callable, Sequence
from typing import Any

from haizen.host.lifetime import python_command
from haizen.server.scheduler.channels import Channel

_SEND_BUFFER_BYTES = 4 << 20


async def start_subprocess(
    module: str, on_message: Callable[[Any], None], arguments: Sequence[str] = (), is_quiet: bool = False
) -> tuple[asyncio.subprocess.Process, Channel]:
    """The module gets the front's process id, its socket's descriptor, and then `arguments`."""
    ours, theirs = socket.socketpair()
    theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
    output = subprocess.DEVNULL if is_quiet else None
    with theirs:
        loop = asyncio.get_running_loop()
        _, channel = await loop.create_unix_connection(lambda: Channel(on_message), sock=ours)
        process = await asyncio.create_subprocess_exec(
            *python_command(module, str(theirs.fileno()), *arguments),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
    return process, channel
