"""A deployment's replicas: start them, replace those that die, and retire them without losing work."""

import asyncio
import itertools
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Protocol

from haizen.core.errors import SetupError
from haizen.host.log import EndpointLog
from haizen.server.scheduler.replica import Receiver, Replica

POLL_SECONDS = 0.02
_MAX_RESTART_DELAY = 30.0
# If an idle replica dies within this many seconds of its start, its replacement waits that long to start.
_HEALTHY_LIFE = 1.0
_slot_numbers = itertools.count()


class Owner(Receiver, Protocol):
    def on_ready(self, replica: Replica) -> None: ...

    def on_lost(self, replica: Replica, cause: str, is_replaced: bool) -> None:
        """The replica will deliver nothing more. Its `running` lists the batches that were lost with it."""
        ...

    def on_failing(self) -> None:
        """The pool calls this after it has set `refusal`, because no replica will start."""
        ...


@dataclass(eq=False)
class Slot:
    """A place that is kept filled with a replica until it is retired."""

    new_replica: Callable[[], Replica]
    # It resolves to why the first replica failed to start, or to None.
    first_try: "asyncio.Future[str | None]"
    number: int = field(default_factory=_slot_numbers.__next__)
    replica: Replica | None = None
    started_at: float = field(default_factory=time.time)
    load_seconds: float | None = None
    failure: str | None = None  # Why the slot's latest replica failed to start.
    is_retired: bool = False
    task: "asyncio.Task[None]" = field(init=False)


class Pool:
    def __init__(self, name: str, owner: Owner) -> None:
        self._name, self._owner = name, owner
        self.new_replica: Callable[[], Replica]
        self.slots: list[Slot] = []
        self.ready: list[Replica] = []  # The replicas that take new work.
        self.replicas: set[Replica] = set()  # All replicas, including those that are starting or draining.
        # Why requests are refused, while no replica is ready and starts keep failing.
        self.refusal: str | None = None
        self.failing_since: float | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    async def resize(self, count: int) -> None:
        """Returns once there are `count` replicas.

        If one fails to start, this raises, but its slot retries.
        """
        spare = self.slots[count:]
        if spare:  # Replicas that are still starting are retired first.
            spare = sorted(self.slots, key=lambda slot: slot.replica not in self.ready)[count:]
        self.grow_to(count)
        await self.retire(spare)
        await _started(self.slots)
        for slot in self.slots:
            if slot.failure:
                raise SetupError(slot.failure)

    def grow_to(self, count: int) -> None:
        self.slots += [self._new_slot(self.new_replica) for _ in range(count - len(self.slots))]

    async def replace(self, new_replica: Callable[[], Replica]) -> None:
        """The old replicas serve until a new one is ready, and stay if it fails."""
        first = self._new_slot(new_replica)
        try:
            await _started([first])
        except BaseException:
            await self.retire([first])
            raise
        old, self.slots, self.new_replica = self.slots, [first], new_replica
        self.grow_to(len(old))
        self.retire(old)

    def retire(self, slots: Iterable[Slot]) -> "asyncio.Future[list[BaseException | None]]":
        """Gives these slots' replicas no more work, and ends each one once its running batches finish."""
        ending = []
        for slot in list(slots):
            slot.is_retired = True
            self.slots = [each for each in self.slots if each is not slot]
            self.ready = [replica for replica in self.ready if replica is not slot.replica]
            if not slot.first_try.done():
                slot.first_try.set_result(None)
            if not (slot.replica and slot.replica.running()):
                slot.task.cancel()
            ending.append(self._keep(asyncio.create_task(_end_when_idle(slot))))
        if not self.slots:
            self.refusal = self.failing_since = None
        # `stop` may cancel these tasks, which is not an error, and most callers never await the result.
        return asyncio.shield(asyncio.gather(*ending, return_exceptions=True))

    async def stop(self) -> None:
        """Ends the replicas at once."""
        for slot in self.slots:
            slot.first_try.cancel()
        self.slots, self.ready = [], []
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _keep(self, task: "asyncio.Task[None]") -> "asyncio.Task[None]":
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _new_slot(self, new_replica: Callable[[], Replica]) -> Slot:
        slot = Slot(new_replica, asyncio.get_running_loop().create_future())
        slot.task = self._keep(asyncio.create_task(self._keep_filled(slot)))
        # `stop` cannot cancel the future that `replace` waits for, because that slot is not yet in `slots`.
        slot.task.add_done_callback(lambda _: slot.first_try.cancel())
        return slot

    async def _keep_filled(self, slot: Slot) -> None:
        failures = 0
        while not slot.is_retired:
            replica = slot.replica = slot.new_replica()
            self.replicas.add(replica)
            try:
                await self._start(slot, replica)
            except (SetupError, OSError) as error:
                failures += 1
                delay = min(0.25 * 2 ** min(failures, 10), _MAX_RESTART_DELAY)
                self._note_failure(slot, str(error), failures, delay)
            else:
                failures, delay = 0, await self._serve(slot, replica)
            finally:
                self.replicas.discard(replica)
            await asyncio.sleep(delay)

    async def _start(self, slot: Slot, replica: Replica) -> None:
        slot.started_at, slot.load_seconds = time.time(), None
        try:
            await replica.start(self._owner)
        except BaseException:
            await replica.stop()
            raise
        slot.load_seconds, slot.failure = time.time() - slot.started_at, None

    def _note_failure(self, slot: Slot, cause: str, failures: int, delay: float) -> None:
        slot.failure = cause
        if slot.first_try.done():
            EndpointLog(self._name).info(f"cannot start a worker, trying again in {delay:g} s: {cause}")
        else:
            slot.first_try.set_result(cause)  # The caller that asked for the slot reports this failure.
        if failures > 1 and not self.ready:
            self.refusal = f"has no worker: {cause}"
            self.failing_since = self.failing_since or time.monotonic()
            self._owner.on_failing()

    async def _serve(self, slot: Slot, replica: Replica) -> float:
        """Gives the replica work until it ends, and returns the seconds to wait before the next start."""
        started, cause, is_replaced = time.monotonic(), "was stopped", False
        try:
            self.refusal = self.failing_since = None
            self.ready.append(replica)
            self._owner.on_ready(replica)
            if not slot.first_try.done():
                slot.first_try.set_result(None)
            cause = await replica.ended()
            if is_replaced := not slot.is_retired:
                EndpointLog(self._name).info(f"a worker {cause}; starting another")
        finally:
            self.ready = [each for each in self.ready if each is not replica]
            try:
                await replica.stop()
            finally:
                self._owner.on_lost(replica, cause, is_replaced)
        # A replica that died at once with no request is replaced after a pause, to avoid a tight restart
        # loop.
        return 0.0 if replica.running() or time.monotonic() - started > _HEALTHY_LIFE else _HEALTHY_LIFE


async def _started(slots: list[Slot]) -> None:
    for slot in [slot for slot in slots if not slot.first_try.done()]:
        await asyncio.wait([slot.first_try])
        if cause := "it was stopped" if slot.first_try.cancelled() else slot.first_try.result():
            raise SetupError(cause)


async def _end_when_idle(slot: Slot) -> None:
    while not slot.task.done() and slot.replica and slot.replica.running():
        await asyncio.sleep(POLL_SECONDS)
    if not slot.task.cancelling():
        slot.task.cancel()
    await asyncio.wait([slot.task])
