"""The one event loop on which all of a model's coroutines run."""

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from haizen.core.errors import Cancelled
from haizen.core.settings import MAX_CONCURRENCY

_POLL_SECONDS = 0.05


class EventLoop:
    """Runs coroutines on a thread that starts with the first one, so a model without any pays nothing."""

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._starting = threading.Lock()

    def settle(self, value: Any, is_wanted: Callable[[], bool] = lambda: True) -> Any:
        """Returns a function's result, awaiting it first if it is awaitable."""
        return self.run(value, is_wanted) if inspect.isawaitable(value) else value

    def run(self, work: Awaitable[Any], is_wanted: Callable[[], bool] = lambda: True) -> Any:
        """Blocks the calling lane. Work that is no longer wanted is cancelled, and its clean-up awaited."""
        loop, ended = self._started(), threading.Event()
        tasks: list[asyncio.Task[tuple[Any, BaseException | None]]] = []

        def start() -> None:
            tasks.append(loop.create_task(_outcome(work)))
            tasks[0].add_done_callback(lambda task: ended.set())

        loop.call_soon_threadsafe(start)
        while not ended.wait(_POLL_SECONDS):
            if not is_wanted():
                loop.call_soon_threadsafe(lambda: tasks[0].cancel())
                ended.wait()  # If something blocks the loop, the front sees this wait as a hang.
                raise Cancelled("the client left")
        value, error = tasks[0].result()
        if error:
            raise error
        return value

    def _started(self) -> asyncio.AbstractEventLoop:
        with self._starting:
            if not self._loop:
                self._loop = loop = asyncio.new_event_loop()
                # A stream blocks one of these threads while it sends a chunk.
                loop.set_default_executor(ThreadPoolExecutor(2 * MAX_CONCURRENCY))
                threading.Thread(target=loop.run_forever, daemon=True).start()
            return self._loop


async def _outcome(work: Awaitable[Any]) -> tuple[Any, BaseException | None]:
    try:
        return await work, None
    except asyncio.CancelledError as error:
        return None, RuntimeError("it was cancelled").with_traceback(error.__traceback__)
    except BaseException as error:  # SystemExit would otherwise stop the loop under every other request.
        return None, error
