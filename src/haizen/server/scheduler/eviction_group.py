"""What a memory budget knows of each model: its workers' sizes, and which deployments load together."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator, Sized
from dataclasses import dataclass
from typing import Protocol

from haizen.core.errors import SetupError
from haizen.core.settings import MB
from haizen.host import memory
from haizen.server.scheduler.pool import Pool
from haizen.server.scheduler.replica import Replica

_HEADROOM = 1.1  # This factor allows for a worker's growth between two measurements.
_FIRST_LOAD_HEADROOM = 64 * MB  # This allows for the same growth while the worker's size is still unknown.
_SHORTEST_TURN, _LONGEST_TURN = 1.0, 30.0


class Load(Protocol):
    """The part of a deployment that the memory budget uses."""

    name: str
    pool: Pool
    batches_running: int

    @property
    def queue(self) -> Sized: ...

    @property
    def background(self) -> Sized: ...

    def hold(self, is_held: bool) -> None:
        """A held deployment starts no batch."""
        ...


class Budget(Protocol):
    """The part of `MemoryBudget` that reservations and eviction groups call."""

    def review_soon(self) -> None: ...

    def check(self, reservation: "MemoryReservation", count: int) -> None:
        """Raises SetupError if `count` workers of this reservation can never fit."""
        ...

    def may_add_a_worker(self, reservation: "MemoryReservation") -> bool: ...


@dataclass(slots=True)
class _Worker:
    now: int = 0  # The worker's resident bytes at the last measurement.
    peak_of_loading: int | None = None  # It is None while the worker loads.


class MemoryReservation:
    """The memory of one deployment's workers. Sizes are bytes per worker, and are kept after an eviction."""

    def __init__(
        self, load: Load, eviction_group: "EvictionGroup", is_private: bool, is_pinned: bool
    ) -> None:
        self.load, self.eviction_group, self.is_private = load, eviction_group, is_private
        self._wants_a_pin = is_pinned
        self.count = 0  # How many workers the deployment has whenever it is loaded.
        self.has_started = self.is_starting = self.has_left = False
        self.loading_bytes = self.serving_bytes = 0
        self.evictions = 0
        self._most_since_loading = 0
        self._workers: dict[Replica, _Worker] = {}
        # A pending request for room: the number of workers, and the future that grants it.
        self.request: tuple[int, asyncio.Future[None]] | None = None

    @property
    def is_pinned(self) -> bool:
        return self._wants_a_pin and self.has_started and not self.request and not self.has_left

    @property
    def size(self) -> int:
        return max(self.loading_bytes, self.serving_bytes)

    @property
    def used(self) -> int:
        return sum(worker.now for worker in self._workers.values())

    @property
    def worker_claim(self) -> int:
        return int(self.size * _HEADROOM) or _FIRST_LOAD_HEADROOM

    def claim(self, count: int) -> int:
        """Returns the bytes to set aside for the present workers, and for further workers up to `count`."""
        replicas, total = self.load.pool.replicas, 0
        for replica in replicas:
            worker = self._workers.get(replica) or _Worker()
            if worker.peak_of_loading is not None:
                total += int(max(worker.now, self.serving_bytes) * _HEADROOM)
            elif self.loading_bytes:
                total += max(int(worker.now * _HEADROOM), self.worker_claim)
            else:
                total += int(worker.now * _HEADROOM) + _FIRST_LOAD_HEADROOM
        return total + max(0, max(count, len(self.load.pool.slots)) - len(replicas)) * self.worker_claim

    def loading(self) -> list[Replica]:
        known = self._workers
        replicas = self.load.pool.replicas
        return [each for each in replicas if each not in known or known[each].peak_of_loading is None]

    def measure(self) -> None:
        known = self._workers
        self._workers = {each: known.get(each) or _Worker() for each in self.load.pool.replicas}
        for replica, worker in self._workers.items():
            worker.now, peak = memory.held_by(replica.pid) if replica.pid else (0, 0)
            if worker.peak_of_loading is not None:
                # A peak above the peak of loading must have come with a request, between two measurements.
                self._note_serving(peak if peak > worker.peak_of_loading else worker.now)

    def _note_serving(self, size: int) -> None:
        self._most_since_loading = max(self._most_since_loading, size)
        self.serving_bytes = max(self.serving_bytes, size)

    def on_loaded(self, replica: Replica) -> None:
        now, peak = memory.held_by(replica.pid) if replica.pid else (0, 0)
        self._workers[replica] = _Worker(now, peak)
        self.loading_bytes = peak
        self._note_serving(now)
        self.eviction_group.on_use()

    def on_request(self) -> None:
        """The deployment calls this when it has a request and no worker."""
        if self.eviction_group.is_loaded:
            self.load.pool.grow_to(self.count)
        self.eviction_group.budget.review_soon()

    def may_add_a_worker(self) -> bool:
        return self.eviction_group.budget.may_add_a_worker(self)

    def end_workers(self) -> None:
        self.measure()
        # Only the peak since the last load is kept, so that one huge request does not raise the claim for
        # ever.
        self.serving_bytes, self._most_since_loading = self._most_since_loading or self.serving_bytes, 0
        self.evictions += bool(self.load.pool.slots)
        self.load.pool.retire(self.load.pool.slots)

    @contextlib.asynccontextmanager
    async def room_for(self, count: int) -> AsyncIterator[None]:
        """Waits until `count` workers may start. The eviction group stays loaded until the block ends."""
        if self.has_started:
            self.eviction_group.budget.check(self, count)
        try:
            if count == self.count and self.eviction_group.is_loaded:
                self.is_starting = True
            else:
                self.request = count, asyncio.get_running_loop().create_future()
                self.eviction_group.budget.review_soon()
                await self.request[1]
            yield
            self.has_started = True
        finally:
            self.request, self.is_starting = None, False
            self.eviction_group.on_use()

    def leave(self) -> None:
        """Ends the reservation. Its memory still counts until its workers have exited."""
        self.count, self.has_left = 0, True
        if self.request and not self.request[1].done():
            self.request[1].set_exception(SetupError("it was stopped"))
        self.eviction_group.budget.review_soon()


class EvictionGroup:
    """A model and its private steps, which load and unload together so that no request waits half-way."""

    def __init__(self, name: str, budget: Budget) -> None:
        self.name, self.budget = name, budget
        self.reservations: list[MemoryReservation] = []
        # This is also true while the group loads, since its room is already set aside.
        self.is_loaded = False
        self.used_at = self.admitted_at = self.measured_at = 0.0
        self.turn_ends = math.inf  # Until this time, the group is not evicted while it has work.
        self.held_since: float | None = None

    def on_use(self) -> None:
        self.used_at = time.monotonic()

    @property
    def is_pinned(self) -> bool:
        return any(each.is_pinned for each in self.reservations)

    @property
    def is_starting(self) -> bool:
        return any(each.is_starting for each in self.reservations)

    @property
    def is_asked_for(self) -> bool:
        """Returns whether a client or a start is waiting for the group. Background work does not count."""
        return any(each.load.queue or _is_waiting(each) for each in self.reservations)

    @property
    def has_work(self) -> bool:
        return self.is_asked_for or any(each.load.background for each in self.reservations)

    @property
    def wants_room(self) -> bool:
        return any(map(_is_waiting, self.reservations)) if self.is_loaded else self.has_work

    @property
    def is_in_flight(self) -> bool:
        is_running = any(each.load.batches_running for each in self.reservations)
        is_waking = self.turn_ends == math.inf and self.has_work and bool(self.loading())
        return is_running or is_waking or self.is_starting

    @property
    def used(self) -> int:
        return sum(each.used for each in self.reservations)

    @property
    def size(self) -> int:
        return sum(each.size * each.count for each in self.reservations)

    @property
    def claim(self) -> int:
        return sum(each.claim(each.count * self.is_loaded) for each in self.reservations)

    @property
    def claim_if_admitted(self) -> int:
        return sum(each.claim(each.request[0] if each.request else each.count) for each in self.reservations)

    @property
    def leaving(self) -> int:
        """Returns the part of the group's claim that belongs to workers that are ending."""
        if not self.is_loaded:
            return self.claim
        return sum(
            each.claim(0) - each.claim(0) * _staying(each) // count
            for each in self.reservations
            if (count := len(each.load.pool.replicas)) > _staying(each)
        )

    def loading(self) -> list[Replica]:
        return [replica for each in self.reservations for replica in each.loading()]

    def look(self, now: float) -> None:
        """Updates the group's state after its pools have started or lost workers by themselves."""
        self.reservations = [
            each for each in self.reservations if not each.has_left or each.load.pool.replicas
        ]
        pools = [each.load.pool for each in self.reservations]
        if not self.is_starting and not any(pool.slots for pool in pools):
            self.is_loaded = False
        if self.is_loaded and self.turn_ends == math.inf and not self.is_starting and not self.loading():
            # The group may serve for twice its load time, so that competing models do not spend all their
            # time loading.
            self.turn_ends = now + min(max(2 * (now - self.admitted_at), _SHORTEST_TURN), _LONGEST_TURN)

    def measure(self, now: float) -> None:
        self.measured_at = now
        for each in self.reservations:
            each.measure()

    def admit(self, now: float) -> None:
        self.is_loaded, self.admitted_at, self.used_at, self.turn_ends = True, now, now, math.inf
        for each in self.reservations:
            if each.request and _is_waiting(each):
                (each.count, granted), each.is_starting = each.request, True
                granted.set_result(None)
            if each.has_started:
                each.load.pool.grow_to(each.count)

    def evict(self) -> None:
        self.is_loaded = False
        for each in self.reservations:
            each.end_workers()

    def hold(self, is_held: bool, now: float) -> None:
        """Holds or releases the model.

        Its private steps are never held, since requests in flight need them.
        """
        if is_held != (self.held_since is not None):
            self.held_since = now if is_held else None
            for each in self.reservations:
                if not each.is_private:
                    each.load.hold(is_held)


def _is_waiting(reservation: MemoryReservation) -> bool:
    return bool(reservation.request and not reservation.request[1].done())


def _staying(reservation: MemoryReservation) -> int:
    return max(reservation.count, len(reservation.load.pool.slots))
