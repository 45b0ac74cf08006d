"""Add workers while requests wait, and take away those that sit idle."""

import asyncio
import time
from collections.abc import Callable

from haizen.core.settings import Scaling
from haizen.host.log import EndpointLog
from haizen.server.scheduler.pool import Pool
from haizen.server.scheduler.queue import RequestQueue
from haizen.server.scheduler.replica import Replica

_TICK_SECONDS = 0.1


async def follow_the_load(
    name: str,
    pool: Pool,
    queue: RequestQueue,
    background: RequestQueue,
    scaling: Scaling,
    has_room: Callable[[], bool],
) -> None:
    """`has_room` says whether there is memory for one more worker."""
    # For each replica, this holds its count of batches and the time when it was last seen busy.
    last_busy: dict[Replica, tuple[int, float]] = {}
    was_short = False
    while True:
        await asyncio.sleep(_TICK_SECONDS)
        now, count = time.monotonic(), len(pool.slots)
        is_short = bool(queue) and len(pool.ready) == count and not any(r.free_lanes for r in pool.ready)
        if is_short and was_short and count < scaling.max_workers:
            # The count at most doubles, because workers that are loading compete with those that answer.
            wanted = min(scaling.max_workers, count + max(1, min(count, len(queue))))
            while len(pool.slots) < wanted and has_room():
                pool.grow_to(len(pool.slots) + 1)
            if len(pool.slots) > count:
                EndpointLog(name).info(f"requests are waiting; going to {len(pool.slots)} workers")
        was_short = is_short

        last_busy = {
            replica: last_busy[replica]
            if not replica.running() and last_busy.get(replica, (-1,))[0] == replica.batches_given
            else (replica.batches_given, now)
            for replica in pool.ready
        }
        for slot in pool.slots[::-1]:
            is_idle = slot.replica in last_busy and now - last_busy[slot.replica][1] > scaling.idle_seconds
            # One worker stays for queued background work, because only a new request would start another.
            fewest = max(scaling.min_workers, bool(background))
            if is_idle and not queue and len(pool.slots) > fewest:
                pool.retire([slot])
                EndpointLog(name).info(
                    f"a worker was idle for {scaling.idle_seconds:g} s; {len(pool.slots)} left"
                )
