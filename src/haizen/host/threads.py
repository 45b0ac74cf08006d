"""Blocking work on files that the caller goes on to delete or reuse."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


async def finish_in_a_thread(function: Callable[P, T], *arguments: P.args, **keywords: P.kwargs) -> T:
    """Works like `asyncio.to_thread`, but a cancelled caller waits until the function has ended.

    A thread cannot be stopped. If the caller cleaned up at once, the thread could still put a half-deleted
    folder in place.
    """
    work = asyncio.ensure_future(asyncio.to_thread(function, *arguments, **keywords))
    try:
        return await asyncio.shield(work)
    except asyncio.CancelledError:
        while not work.done():
            with contextlib.suppress(asyncio.CancelledError, Exception):
                await asyncio.shield(work)
        raise
