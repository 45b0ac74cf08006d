"""The front process's life: listen, start each model, serve until a signal, drain, stop."""

import asyncio
import contextlib
import resource
import signal
from collections.abc import Collection, Sequence

from haizen.api.listener import Listener
from haizen.api.routes import native_routes
from haizen.core.settings import CompileOrder, Limits
from haizen.host.memory import settle_after_loading
from haizen.host.quiet import say
from haizen.serving.server import Server


async def run_front(
    orders: Sequence[CompileOrder], limits: Limits, host: str, port: int, allowed_hosts: Collection[str]
) -> None:
    _allow_many_connections()
    server = Server(limits)
    for order in orders:
        server.add(order.name)
    listener = Listener(host, port, native_routes(server), allowed_hosts, grace=limits.timeout)
    starting = asyncio.create_task(_start_models(server, orders, listener.url))
    starting.add_done_callback(
        lambda task: listener.close() if not task.cancelled() and task.exception() else None
    )

    def on_signal() -> None:
        starting.cancel()
        listener.close()

    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, on_signal)
    try:
        await listener.run()
    finally:
        starting.cancel()
        await asyncio.wait([starting])
        await server.stop()
    if not starting.cancelled():
        starting.result()


async def _start_models(server: Server, orders: Sequence[CompileOrder], url: str) -> None:
    for order in orders:  # One at a time, since each is timed.
        await server.compile_and_start(order)
        description = server.endpoint(order.name).deployment.description
        path = "/predict" if len(orders) == 1 else f"/predict/{order.name}"
        say(f"{order.name} ({description and description.build}) is ready at {url}{path}")
    settle_after_loading()


def _allow_many_connections() -> None:
    """The usual soft limit of 1,024 descriptors is below what the queues admit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        wanted = 65536 if hard == resource.RLIM_INFINITY else min(hard, 65536)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
