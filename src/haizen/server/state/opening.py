"""Open the state that a server or a command is to use."""

import contextlib
import importlib.util
from collections.abc import AsyncIterator

from haizen.core.errors import MissingExtra
from haizen.server.state.base import State
from haizen.server.state.sqlite import Store


@contextlib.asynccontextmanager
async def opened_state(url: str | None) -> AsyncIterator[State]:
    """Opens the shared state at `url`, or this machine's state if `url` is None."""
    if url is None:
        yield Store()
        return
    if not importlib.util.find_spec("psycopg"):
        raise MissingExtra("a shared state", "postgres")
    from haizen.server.state.postgres.store import connected

    async with connected(url) as store:
        yield store
