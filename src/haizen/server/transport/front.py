"""The front process's life: serve until a signal, drain, stop."""

import asyncio
import contextlib
import signal
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Protocol

from haizen.server.scheduler.server import Server
from haizen.server.transport.connection_limiter import CONNECTION_LIMITER


class Port(Protocol):
    async def run(self) -> None:
        """Serves the port. It returns after `close`, once the requests in flight are answered."""
        ...

    def close(self) -> None:
        """Stops taking requests. A second call also stops waiting for the requests in flight."""
        ...


async def serve_until_signalled(
    server: Server,
    ports: Sequence[Port],
    start: Awaitable[None],
    before_stopping: Callable[[], None] = lambda: None,
) -> None:
    """`start` runs while the ports answer. If it fails, they close and its error is raised."""
    CONNECTION_LIMITER.allow_many()
    starting = asyncio.ensure_future(start)

    is_closing = asyncio.Event()

    def close() -> None:
        starting.cancel()
        is_closing.set()
        for port in ports:
            port.close()

    async def give_up_at_last() -> None:
        """Stops the server after the grace period, so that each remaining request gets an error.

        Only a stream or a long queue lasts that long.
        """
        await is_closing.wait()
        await asyncio.sleep(server.grace() + 1)
        await server.stop()
        await asyncio.sleep(1)
        close()

    impatience = asyncio.create_task(give_up_at_last())
    starting.add_done_callback(lambda task: close() if not task.cancelled() and task.exception() else None)
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, close)
    try:
        await asyncio.gather(*(port.run() for port in ports))
    finally:
        impatience.cancel()
        starting.cancel()
        await asyncio.wait([starting])
        before_stopping()
        await server.stop()
    if not starting.cancelled():
        starting.result()


@contextlib.asynccontextmanager
async def stopping_on_failure(server: Server) -> AsyncIterator[None]:
    try:
        yield
    except BaseException:
        await server.stop()
        raise
