"""The front process's life: listen, start each model, serve until a signal, drain, stop."""

import asyncio
import contextlib
import functools
import resource
import signal
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from haizen.api.guard import Access
from haizen.api.listener import Address, Listener
from haizen.api.routes import native_routes
from haizen.api.routing import Route
from haizen.core.settings import CompileOrder, Limits, Scaling
from haizen.host.memory import settle_after_loading
from haizen.host.quiet import say
from haizen.serving.reload import serve_and_reload
from haizen.serving.server import Server


class Port(Protocol):
    async def run(self) -> None:
        """Returns after `close`, once the requests in flight are answered."""
        ...

    def close(self) -> None:
        """A second call stops waiting for requests in flight."""
        ...


@dataclass(frozen=True)
class Plan:
    orders: Sequence[CompileOrder]
    limits: Limits
    scaling: Scaling | None  # None leaves the number of workers to each model.
    reload: bool


async def run_front(
    plan: Plan, address: Address, access: Access, more_routes: Callable[[Server], list[Route]]
) -> None:
    server = Server(plan.limits)
    for order in plan.orders:
        server.add(order.name)
    listener = Listener(address, native_routes(server) + more_routes(server), access)
    await serve_until_signalled(server, [listener], _start_models(server, plan, listener.url))


async def serve_until_signalled(
    server: Server,
    ports: Sequence[Port],
    start: Awaitable[None],
    before_stopping: Callable[[], None] = lambda: None,
) -> None:
    """`start` runs while the ports answer. If it fails, they close and its error is raised."""
    _allow_many_connections()
    starting = asyncio.ensure_future(start)

    is_closing = asyncio.Event()

    def close() -> None:
        starting.cancel()
        is_closing.set()
        for port in ports:
            port.close()

    async def give_up_at_last() -> None:
        """Only a stream or a long queue outlasts the grace. Ending the workers gives each its error."""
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


async def _start_models(server: Server, plan: Plan, url: str) -> None:
    def announce(name: str) -> None:
        description = server.endpoint(name).deployment.description
        path = "/predict" if len(plan.orders) == 1 else f"/predict/{name}"
        say(f"{name} ({description and description.build}) is ready at {url}{path}")

    # One at a time, since each is timed.
    if plan.reload:
        turn = asyncio.Lock()
        await asyncio.gather(
            *(
                serve_and_reload(server, order, plan.scaling, turn, functools.partial(announce, order.name))
                for order in plan.orders
            )
        )
    for order in plan.orders:
        await server.compile_and_start(order, plan.scaling)
        announce(order.name)
    settle_after_loading()


def _allow_many_connections() -> None:
    """The usual soft limit of 1,024 descriptors is below what the queues admit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        wanted = 65536 if hard == resource.RLIM_INFINITY else min(hard, 65536)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
