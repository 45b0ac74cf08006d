"""Keep all models' workers within one budget of memory: load on demand, and evict the idlest."""

import asyncio
import contextvars
import math
import time

from haizen.core.errors import SetupError
from haizen.core.settings import MB
from haizen.host import memory
from haizen.host.log import EndpointLog, log
from haizen.server.scheduler.eviction_group import EvictionGroup, Load, MemoryReservation

_URGENT_SECONDS, _CALM_SECONDS = 0.01, 0.2  # These are the intervals between reviews.
_IDLE_MEASURE_SECONDS = 3.0
_IDLE_SECONDS = 0.1  # A shorter pause is only the gap between one client's requests.
# Work that can wait, such as an extra worker or a shadow's request, evicts only models idle this long.
_LONG_IDLE_SECONDS = 2.0
_BACKGROUND_PATIENCE = 30.0
# The budget stops expecting room from a group that has been loading or draining for longer than this.
_STUCK_SECONDS = 5.0


class MemoryBudget:
    """`_review` makes every decision from the present state alone, so no decision has to be undone."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._name = f"the memory budget of {size / MB:g} MB (--memory-budget-mb)"
        self.eviction_groups: list[EvictionGroup] = []
        # The groups that wait for room, in order, each with the time when it began to wait.
        self._waiting: dict[EvictionGroup, float] = {}
        self._to_hold: set[EvictionGroup] = set()
        self._paused: set[int] = set()
        self._timer: asyncio.Handle | None = None
        self._is_due = self._has_warned = False

    def new_eviction_group(self, name: str) -> EvictionGroup:
        return EvictionGroup(name, self)

    def new_reservation(
        self, load: Load, eviction_group: EvictionGroup, is_private: bool, is_pinned: bool
    ) -> MemoryReservation:
        eviction_group.reservations.append(
            reservation := MemoryReservation(load, eviction_group, is_private, is_pinned)
        )
        if eviction_group not in self.eviction_groups:
            self.eviction_groups.append(eviction_group)
        return reservation

    @property
    def used(self) -> int:
        return sum(each.used for each in self.eviction_groups)

    def check(self, reservation: MemoryReservation, count: int) -> None:
        """Raises SetupError unless `count` workers fit beside the pinned models.

        A model that is itself pinned must also leave enough room for each unpinned model.
        """
        own = reservation.eviction_group
        needed = own.size + reservation.size * (count - reservation.count)
        others = [each for each in self.eviction_groups if each is not own]
        room = self.size - sum(each.size for each in others if each.is_pinned)
        if needed > room:
            raise SetupError(f"it needs {needed / MB:.0f} MB, which is over {self._room_for(own)}")
        for other in others if own.is_pinned else ():
            if not other.is_pinned and other.name != own.name and other.size > room - needed:
                raise SetupError(
                    f"its min_workers would keep {needed / MB:.0f} MB of {self._name}, "
                    f"and leave too little for {other.name}, which needs {other.size / MB:.0f} MB"
                )

    def _room_for(self, own: EvictionGroup) -> str:
        pinned = [each for each in self.eviction_groups if each is not own and each.is_pinned]
        if not pinned:
            return self._name
        names = ", ".join(sorted({each.name for each in pinned})[:5]) + ", ..." * (len(pinned) > 5)
        kept = sum(each.size for each in pinned) / MB
        return f"{self._name}, less the {kept:.0f} MB that min_workers keeps for {names}"

    def may_add_a_worker(self, reservation: MemoryReservation) -> bool:
        """Returns whether one more worker fits now. If not, idle models may be evicted for the next try."""
        if self._waiting or not reservation.eviction_group.is_loaded:
            return False
        self.review_soon()
        return self._make_room_at_no_cost(
            reservation.worker_claim, reservation.eviction_group, time.monotonic()
        )

    def review_soon(self) -> None:
        if not self._is_due:
            self._review_in(0)

    def _review_in(self, seconds: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._is_due = not seconds
        # The review gets an empty context, because the workers that it starts belong to no request.
        self._timer = asyncio.get_running_loop().call_later(
            seconds, self._review, context=contextvars.Context()
        )

    def _review(self) -> None:
        now, self._to_hold = time.monotonic(), set()
        self._look(now)
        if not self.eviction_groups:
            self._is_due = False
            return
        self._review_in(_CALM_SECONDS)
        is_within = self._get_within(now)
        self._admit_in_turn(now)
        for each in self.eviction_groups:
            each.hold(each in self._to_hold and each.is_loaded, now)
        loading = [each for each in self.eviction_groups if each.loading()]
        self._watch_the_loading(loading, is_within)
        if (
            self._waiting
            or loading
            or not is_within
            or any(each.admitted_at == now for each in self.eviction_groups)
        ):
            self._review_in(_URGENT_SECONDS)

    def _look(self, now: float) -> None:
        for each in self.eviction_groups:
            each.look(now)
            since = now - each.measured_at
            is_active = each.used_at > each.measured_at or each.is_in_flight
            is_changing = each.loading() or (each.used and not each.is_loaded)
            if is_changing or since > (_CALM_SECONDS / 2 if is_active else _IDLE_MEASURE_SECONDS):
                each.measure(now)
        self.eviction_groups = [each for each in self.eviction_groups if each.reservations]
        wanting = {each: self._waiting.get(each, now) for each in self.eviction_groups if each.wants_room}
        self._waiting = dict(sorted(wanting.items(), key=lambda pair: pair[1]))

    def _get_within(self, now: float) -> bool:
        """Evicts models if workers have grown past the budget, and returns whether no more is to be done.

        The most recently used model keeps its room, unless it is too large by itself.
        """
        if self._short_of(0) <= 0:
            return True
        movable = [each for each in self.eviction_groups if each.is_loaded and not each.is_pinned]
        newest = max(movable, key=lambda each: (each.is_starting, each.used_at), default=None)
        if not self._make_room(0, newest, now):
            return False
        if self.used > self.size and not any(each.loading() for each in self.eviction_groups):
            if not self._has_warned:
                self._has_warned = True
                log.warning(f"the workers have grown to {self.used / MB:.0f} MB, over {self._name}")
            return self._make_room(0, None, now)
        return True

    def _admit_in_turn(self, now: float) -> None:
        for each, since in list(self._waiting.items()):
            wanted = each.claim_if_admitted - each.claim
            if not each.is_asked_for and now - since < _BACKGROUND_PATIENCE:
                has_room = self._make_room_at_no_cost(wanted, each, now)
            elif stuck := self._stuck_in_the_way(each, now):
                self._to_hold.update(other for other in stuck if other.held_since is not None)
                has_room = False
            elif not (has_room := self._make_room(wanted, each, now)):
                return
            # An evicted group's workers must have exited first.
            if has_room and (each.is_loaded or not each.claim):
                del self._waiting[each]
                each.admit(now)

    def _stuck_in_the_way(self, asker: EvictionGroup, now: float) -> list[EvictionGroup]:
        """Returns the stuck groups that keep `asker` out, so that later groups need not wait for them."""
        others = [each for each in self.eviction_groups if each is not asker and each.is_loaded]
        stuck = [each for each in others if not each.is_pinned and _is_stuck(each, now)]
        fixed = sum(each.claim for each in others if each.is_pinned or each in stuck)
        return stuck if fixed + asker.claim_if_admitted > self.size else []

    def _short_of(self, wanted: int) -> int:
        return sum(each.claim for each in self.eviction_groups) + wanted - self.size

    def _make_room_at_no_cost(self, wanted: int, asker: EvictionGroup, now: float) -> bool:
        if (short := self._short_of(wanted)) <= 0:
            return True
        short -= sum(each.leaving for each in self.eviction_groups)
        idle = self._idle(asker, now - _LONG_IDLE_SECONDS)
        if sum(each.claim for each in idle) >= short:
            self._evict(idle, short, asker)
        return False

    def _make_room(self, wanted: int, asker: EvictionGroup | None, now: float) -> bool:
        """Evicts or drains others. Returns whether `wanted` bytes are free, or no more can ever be freed."""
        if (short := self._short_of(wanted)) <= 0:
            return True
        leaving = sum(each.leaving for each in self.eviction_groups)
        others = self._movable(asker)
        short = self._evict(self._idle(asker, now - _IDLE_SECONDS), short - leaving, asker)
        spared = self._end_spare_workers(short)
        short -= spared
        for busy in sorted(self._movable(asker), key=_order_of_giving_way):
            if short <= 0:
                break
            short -= 0 if _is_stuck(busy, now) else busy.claim
            if now >= busy.turn_ends:
                self._to_hold.add(busy)
                if not busy.is_in_flight:
                    self._evict([busy], 1, asker)
        return not (others or leaving or spared)

    def _movable(self, asker: EvictionGroup | None) -> list[EvictionGroup]:
        return [
            each
            for each in self.eviction_groups
            if each.is_loaded and each is not asker and not each.is_pinned
        ]

    def _idle(self, asker: EvictionGroup | None, since: float) -> list[EvictionGroup]:
        """Returns the evictable groups that have been idle from before `since`, the longest idle first."""
        quiet = [each for each in self._movable(asker) if not each.has_work and not each.is_in_flight]
        return sorted((each for each in quiet if each.used_at < since), key=lambda each: each.used_at)

    def _evict(self, candidates: list[EvictionGroup], short: int, asker: EvictionGroup | None) -> int:
        """Evicts candidates until `short` bytes are freed, and returns how many bytes are still missing."""
        for each in candidates:
            if short <= 0:
                break
            short -= each.claim
            each.evict()
            EndpointLog(each.name).info(f"unloaded to make room{f' for {asker.name}' if asker else ''}")
        return short

    def _end_spare_workers(self, short: int) -> int:
        """Retires workers that autoscaling added, and returns the bytes that they will free."""
        spared = 0
        for reservation in (
            reservation for each in self.eviction_groups for reservation in each.reservations
        ):
            pool = reservation.load.pool
            while spared < short and len(pool.slots) > max(reservation.count, 1):
                pool.retire(pool.slots[-1:])
                spared += reservation.worker_claim
        return spared

    def _watch_the_loading(self, loading: list[EvictionGroup], is_within: bool) -> None:
        """Pauses a first load, whose size is unknown, while room is made. Kills a load that cannot fit."""
        starting = [each for each in loading if each.is_starting]
        can_give = any(each.leaving for each in self.eviction_groups) or any(
            not each.is_starting for each in self._movable(None)
        )
        paused = {
            replica.pid
            for each in (starting if can_give and not is_within else ())
            for replica in each.loading()
            if replica.pid
        }
        for pid in paused ^ self._paused:
            memory.pause(pid, pid in paused)
        self._paused = paused
        culprits = [each for each in loading if each.is_starting or not each.is_pinned]
        if culprits and self.used > self.size and (is_within or not can_give):
            last = max(culprits, key=lambda each: each.admitted_at)
            beside = " beside another model's start" * any(each is not last for each in starting)
            for replica in last.loading():
                replica.kill(f"outgrew {self._room_for(last)}{beside}")


def _order_of_giving_way(eviction_group: EvictionGroup) -> tuple[bool, float]:
    is_busy = eviction_group.has_work or eviction_group.is_in_flight
    return is_busy, eviction_group.turn_ends if is_busy else eviction_group.used_at


def _is_stuck(eviction_group: EvictionGroup, now: float) -> bool:
    since = eviction_group.admitted_at if eviction_group.turn_ends == math.inf else eviction_group.held_since
    return since is not None and now - since > _STUCK_SECONDS and eviction_group.is_in_flight
