"""A durable task belongs to one front for as long as it renews its lease. No clocks are compared."""

import asyncio
import contextlib
import secrets
from collections.abc import Awaitable, Callable
from datetime import timedelta
from typing import Any

from haizen.host.log import log
from haizen.server.state.base import StateUnavailable

Query = Callable[..., Awaitable[list[tuple[Any, ...]]]]

_LEASE = timedelta(seconds=10)
# A front trusts its lease for this long from when it asked for it. The rest of the lease lets the work stop.
_TRUSTED_SECONDS = 8
_RENEWAL_SECONDS = 1

_TAKE = """
    INSERT INTO haizen_leases VALUES (%s, %s, now() + %s)
    ON CONFLICT (duty) DO UPDATE SET holder = excluded.holder, expires = excluded.expires
    WHERE haizen_leases.expires < now() RETURNING 1
"""
_RENEW = "UPDATE haizen_leases SET expires = now() + %s WHERE duty = %s AND holder = %s RETURNING 1"
_GIVE_BACK = "DELETE FROM haizen_leases WHERE duty = %s AND holder = %s"


async def under_a_lease(query: Query, durable_task: str, work: Callable[[], Awaitable[None]]) -> bool:
    """Implements `State.alone` with a lease."""
    clock, holder = asyncio.get_running_loop().time, secrets.token_hex(8)
    limit = asyncio.timeout_at(clock() + _TRUSTED_SECONDS)

    async def renew() -> None:
        while True:
            await asyncio.sleep(_RENEWAL_SECONDS)
            with contextlib.suppress(StateUnavailable):
                asked = clock()
                if await query(_RENEW, _LEASE, durable_task, holder) and not limit.expired():
                    limit.reschedule(asked + _TRUSTED_SECONDS)

    try:
        if not await query(_TAKE, durable_task, holder, _LEASE):
            return False
    except StateUnavailable:
        return False
    renewing = asyncio.create_task(renew())
    try:
        async with limit:
            await work()
    except StateUnavailable as error:
        log.warning(f"{durable_task} is interrupted, and will go on: {error}")
    except TimeoutError:
        if not limit.expired():
            raise
        log.warning(f"{durable_task} is interrupted, and will go on: this front could not renew its lease")
    else:
        return True
    finally:
        renewing.cancel()
        with contextlib.suppress(StateUnavailable):
            await query(_GIVE_BACK, durable_task, holder)
    return False
