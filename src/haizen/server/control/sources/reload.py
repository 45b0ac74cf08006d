"""--reload: add a version when a model's files change."""

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path

from haizen.artifacts.changes import marks_of
from haizen.core.errors import Conflict, SetupError
from haizen.core.model_spec import CompileOrder
from haizen.host.log import EndpointLog, log

_POLL_SECONDS = 0.3


async def serve_and_reload(order: CompileOrder, load: Callable[[], Awaitable[None]]) -> None:
    """A version that fails to load leaves the one before it serving."""
    seen = await asyncio.to_thread(marks_of, order)
    while True:
        try:
            await load()
        except (SetupError, Conflict) as error:
            if not seen:
                raise  # The source has no local file whose edit could fix the error.
            log.info(f"{error}; waiting for an edit")
        # A handler may write into its folder as it loads, which must not count as an edit.
        if Path(order.source).is_dir():
            seen = await asyncio.to_thread(marks_of, order)
        seen = await _next_change(order, seen)
        EndpointLog(order.name).info("its files changed; reloading")


async def _next_change(order: CompileOrder, seen: dict[Path, tuple[int, int]]) -> dict[Path, tuple[int, int]]:
    """Waits for the files to change, and then to stop changing."""
    before = seen
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        now = await asyncio.to_thread(marks_of, order)
        if now == before != seen:
            return now
        before = now
