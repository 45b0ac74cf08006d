"""A deployment: one version of a model, with its queue and replicas."""

import asyncio
import contextlib
import dataclasses
import functools
import math
import shutil
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import Protocol
from urllib.parse import quote

from haizen.artifacts.versions import is_version
from haizen.core.errors import Cancelled, DeadlineExceeded, HaizenError, NotReady, WorkerLost
from haizen.core.messages import VERSION_HEADER, Request, Result
from haizen.core.predictor import Description
from haizen.core.settings import Limits, Scaling
from haizen.host.log import EndpointLog
from haizen.server.scheduler.batch_sizes import fair_share, usual_size
from haizen.server.scheduler.cores import CoreBudget
from haizen.server.scheduler.counters import Counters
from haizen.server.scheduler.deadlines import Deadlines
from haizen.server.scheduler.eviction_group import EvictionGroup, MemoryReservation
from haizen.server.scheduler.idle_capacity import IdleCapacity
from haizen.server.scheduler.load_shedding import Capacity, LoadShedder
from haizen.server.scheduler.long_batches import LongBatches
from haizen.server.scheduler.pool import POLL_SECONDS, Pool
from haizen.server.scheduler.queue import QueuedRequest, RequestQueue
from haizen.server.scheduler.replica import Replica
from haizen.server.scheduler.scaler import follow_the_load
from haizen.server.scheduler.stream import Stream
from haizen.server.telemetry.metrics import Metrics
from haizen.server.telemetry.request_trace import TRACE_CONTEXT

_IDLE_CAPACITY_POLL_SECONDS = 0.005
# Even under constant load from clients, background work gets one batch after it has waited this long.
_LONGEST_YIELD_SECONDS = 0.5


class RequestObserver(Protocol):
    """Sees each request that clients send to a deployment. Canaries and shadows use this."""

    def marked(self, request: Request) -> Request: ...

    def follow(self, queued: QueuedRequest) -> None: ...

    def on_refusal(self) -> None: ...


class Deployment:
    def __init__(
        self, name: str, limits: Limits, budget: CoreBudget, idle_capacity: IdleCapacity, metrics: Metrics
    ) -> None:
        self.name, self.limits, self.budget = name, limits, budget
        self.version, self._is_pinned = "1.0", False
        self.own_timeout: float | None = None  # This version's own time-out, which replaces the server's.
        self.names_its_version = False  # Whether each reply has a header with the version.
        self.is_unbatched = False  # Whether the model's config.pbtxt has a max_batch_size of 0.
        self.is_retired = False  # Whether it has been removed from its endpoint.
        self.watch: RequestObserver | None = None
        # These count clients' requests only. An error is a status of 500 or more.
        self.requests = self.errors = 0
        self.batches_running = self.in_the_background = 0
        self._requests_running = 0
        self.background = RequestQueue(name, limits)
        self.description: Description | None = None
        self.queue = RequestQueue(name, limits)
        self.pool = Pool(name, self)
        self.shedder: LoadShedder | None = None  # It is None if load shedding is off.
        # These are set under a memory budget. The reservation is made when workers start on this machine.
        self.eviction_group: EvictionGroup | None = None
        self.reservation: MemoryReservation | None = None
        self._is_held = False
        # This stops whatever only the replicas use, such as the private model behind a handler.
        self.after_stopping: Callable[[], Awaitable[None]] | None = None
        self._counters = Counters(name, metrics)
        self._loop, self._deadlines = asyncio.get_running_loop(), Deadlines(limits.timeout, self._expire)
        # Each of these replicas is retrying one suspect request, and may run nothing else.
        self._reserved: set[Replica] = set()
        self._long = LongBatches(self._dispatch)
        # The first request of the batch that is on an express lane.
        self._express: QueuedRequest | None = None
        self._idle_capacity, self._yielded_at = idle_capacity, 0.0
        self._idle_capacity_timer: asyncio.TimerHandle | None = None
        idle_capacity.loads.add(self)
        self._refusal: str | None = "is still being prepared"
        self._wanted_workers = 0
        self._most_workers = self._lanes_of_a_worker = 1
        self.live_samples: Path | None = None  # The folder that its workers share under --optimize.
        self.folders: list[str] = []  # Temporary folders, which `stop` deletes.
        self._news: set[str] = set()
        self._scaler: asyncio.Task[None] | None = None
        self._batch_timer: asyncio.TimerHandle | None = None

        self._batch_size = metrics.batch_size.of[name]
        self._queue_seconds = metrics.queue_seconds.of[name]
        self._restarts = metrics.restarts.labels(name)

    @property
    def version(self) -> str:
        return self._version

    @version.setter
    def version(self, version: str) -> None:
        self._version, self._version_header = version, (VERSION_HEADER, quote(version).encode())

    def pin_version(self, version: str) -> None:
        """Fixes the version, so that `take_version` ignores the one that the model's own files name."""
        self.version, self._is_pinned = version, True

    def take_version(self, version: str) -> None:
        if not self._is_pinned:
            self.version = version

    def take_timeout(self, timeout: float) -> None:
        """Gives this deployment its own time-out. Call it before the deployment starts."""
        self.own_timeout = timeout
        self.set_times(timeout, self.limits.hang_timeout, self.limits.hang_setting)

    def set_times(self, timeout: float, hang_timeout: float, hang_setting: str) -> None:
        is_another = timeout != self.limits.timeout
        self.limits = dataclasses.replace(
            self.limits, timeout=timeout, hang_timeout=hang_timeout, hang_setting=hang_setting
        )
        if is_another:
            self._deadlines = Deadlines(timeout, self._expire)
            self.shedder = self.shedder and LoadShedder(self.name, self.limits)

    @property
    def state(self) -> str:
        if self.pool.ready:
            return "ready"
        if self.description is None:
            return "preparing"
        is_waking = not self.pool.refusal and all(not slot.first_try.done() for slot in self.pool.slots)
        return "idle" if (self._scaler or self.reservation) and is_waking else "restarting"

    @property
    def can_answer(self) -> bool:
        return self.state in ("ready", "idle")

    @property
    def number(self) -> int:
        """Returns the whole-number part of the version, or 1 if it has none."""
        whole = self.version.partition(".")[0]
        return int(whole) if is_version(whole) else 1

    def described(self) -> Description:
        if self.description is None:
            raise NotReady(f"{self.name} is still being prepared")
        return self.description

    async def start(self, new_replica: Callable[[], Replica], scaling: Scaling) -> None:
        """Starts the replicas, in place of any present ones. One replica starts even if the minimum is 0."""
        async with self._room_for(1):
            await self.pool.replace(new_replica)
        async with self._room_for(max(scaling.min_workers, 1)):
            self._refusal = None
            if scaling.min_workers != scaling.max_workers and not self._scaler:
                has_room = self.reservation.may_add_a_worker if self.reservation else lambda: True
                following = follow_the_load(
                    self.name, self.pool, self.queue, self.background, scaling, has_room
                )
                self._scaler, self._most_workers = asyncio.create_task(following), scaling.max_workers
            await self.pool.resize(max(scaling.min_workers, len(self.pool.slots)))

    def _room_for(self, workers: int) -> contextlib.AbstractAsyncContextManager[None]:
        return self.reservation.room_for(workers) if self.reservation else contextlib.nullcontext()

    def hold(self, is_held: bool) -> None:
        """A held deployment starts no batch, so that it can drain and give its memory to another model."""
        self._is_held = is_held
        self._dispatch()

    def scale(self, count: int) -> "asyncio.Task[None]":
        """Scales to `count` workers. With 0, new requests are refused, but queued ones are still answered."""
        self._wanted_workers, self._refusal = count, None if count else "has no worker"
        self.pool.grow_to(count)
        self._dispatch()
        return asyncio.create_task(self._reach(count))

    async def _reach(self, count: int) -> None:
        while count == self._wanted_workers == 0 and (self.queue or self.batches_running):
            await asyncio.sleep(POLL_SECONDS)
        if count == self._wanted_workers:
            await self.pool.resize(count)

    async def stop(self) -> None:
        """Ends the replicas at once. To let requests in flight finish, the caller must drain it first."""
        self._refusal, self._wanted_workers = "is shutting down", -1
        if self._scaler:
            self._scaler.cancel()
        if self.reservation:
            self.reservation.leave()
        await self.pool.stop()
        for folder in filter(None, (self.live_samples, *self.folders)):
            await asyncio.to_thread(shutil.rmtree, str(folder), ignore_errors=True)
        self.on_failing()
        if after_stopping := self.after_stopping:
            self.after_stopping = None
            await after_stopping()

    def check_room(self, size: int, timeout: float = math.inf) -> None:
        """Raises what `submit` would, so that a body need not be read only to be refused."""
        if self._refusal or self.pool.refusal:
            if self.watch:
                self.watch.on_refusal()
            raise NotReady(f"{self.name} {self._refusal or self.pool.refusal}")
        self.queue.check_room(size, self._room_in_a_forming_batch)
        if self.shedder and self.queue:
            self.shedder.check(self.queue, timeout, self._capacity)

    def _capacity(self) -> Capacity:
        lanes = self._lanes_of_a_worker * max(len(self.pool.slots), self._most_workers)
        max_batch = usual_size(self.description, self.queue) if self.description else 1
        return Capacity(max_batch, self.batches_running, min(lanes, self.budget.cores))

    def _room_in_a_forming_batch(self) -> int:
        """Returns how many requests a free lane is about to take, since those do not count as waiting."""
        replica = self._replica_for(is_suspect=False)
        is_forming = replica and (replica.description.batch_delay or not self.queue)
        return replica.description.max_batch if replica and is_forming else 0

    def submit(self, request: Request, timeout: float) -> QueuedRequest:
        self.check_room(len(request.body), timeout)
        self.requests += 1
        if not (watch := self.watch):
            return self._enqueue(self.queue, request, timeout)
        watch.follow(queued := self._enqueue(self.queue, watch.marked(request), timeout))
        return queued

    def submit_in_the_background(self, request: Request, timeout: float = math.inf) -> QueuedRequest:
        if self._refusal or self.pool.refusal:
            raise NotReady(f"{self.name} {self._refusal or self.pool.refusal}")
        self.background.check_room(len(request.body), lambda: 0)
        return self._enqueue(self.background, request, timeout)

    def _enqueue(self, queue: RequestQueue, request: Request, timeout: float) -> QueuedRequest:
        queued = QueuedRequest(
            request, self._loop.create_future(), time.monotonic(), is_background=queue is self.background
        )
        if (trace_context := TRACE_CONTEXT.get()) and not queued.is_background:
            queued.hop = trace_context.follow(request, self.name, self.version)
        if timeout < math.inf:
            queued.timeout = timeout
            self._deadlines.watch(queued)
        queue.add(queued)
        if not self.pool.slots:
            self.reservation.on_request() if self.reservation else self.pool.grow_to(1)
        self._dispatch()
        return queued

    def abandon(self, queued: QueuedRequest, error: HaizenError) -> None:
        """Fails a request now, and takes it out of the queue or tells its worker to drop it."""
        if queued.is_over:
            return
        if queued.recall:
            queued.recall(queued)
            if self.shedder and isinstance(error, Cancelled) and not queued.stream:
                self.shedder.on_left_running(queued)
        else:
            (self.background if queued.is_background and not queued.is_suspect else self.queue).remove(queued)
        self._fail(queued, error)
        self._dispatch()  # The request may have been a suspect that was blocking the queue.

    def _fail(self, queued: QueuedRequest, error: HaizenError) -> None:
        self.errors += error.status >= 500 and not queued.is_background and not queued.is_over
        queued.fail(error)

    def _expire(self, queued: QueuedRequest) -> None:
        where = "running" if queued.recall else "waiting in the queue"
        late = DeadlineExceeded(f"no answer within {queued.timeout:g} s; the request was still {where}")
        self.abandon(queued, late)

    def _dispatch(self) -> None:
        self._fill_the_lanes()
        if self.budget.lending.borrowers:
            self.budget.lending.settle()

    def _fill_the_lanes(self) -> None:
        """Gives queued requests to free lanes.

        A batch is whatever queued up while the lanes were busy, unless the model asks for a delay.
        """
        queue, budget = self.queue, self.budget
        while queue and (replica := self._replica_for(queue.first.is_suspect)):
            if self.batches_running and budget.in_use >= budget.cores:
                budget.wait_for_a_core(self._dispatch)
                self._pass_the_long()
                return
            if self.shedder and len(queue) > 1 and (refusal := self.shedder.too_late(queue)):
                queue.remove(late := queue.first)
                self._fail(late, refusal)
                continue
            description = replica.description
            lanes = min(self._lanes_of_a_worker * len(self.pool.ready), budget.cores)
            size = fair_share(description, len(queue) + self._requests_running, lanes)
            delay = description.batch_delay
            if queue.first.is_suspect:
                self._reserved.add(replica)
                size = 1
            elif delay and len(queue) < size and self._wait_for_more(delay):
                return
            queued_requests = queue.take(size, bool(delay), description.batch_bytes)
            self._run(replica, queued_requests, not queue)
            self._count(queued_requests)
        if self._long.passable or budget.lending.borrowers:
            self._pass_the_long()
        if self.background:
            self._dispatch_the_background()

    def _count(self, queued_requests: Sequence[QueuedRequest]) -> None:
        self._batch_size.observe(len(queued_requests))
        self._queue_seconds.observe(queued_requests[0].waited)
        for queued in queued_requests:
            self._counters.queue_seconds += queued.waited

    def _pass_the_long(self) -> None:
        """Gives short requests an express lane, even if no core is free.

        That is done while only long batches run, or while lanes that would be free are lent.
        """
        if not (queue := self.queue) or queue.first.is_suspect or self._is_held or self._express:
            return
        are_all_long = 0 < self.batches_running == len(self._long.passable)
        if not are_all_long and not any(each.has_lanes_away for each in self.pool.ready):
            return
        free = (
            each for each in self.pool.ready if each.has_a_free_express_lane and each not in self._reserved
        )
        if (replica := next(free, None)) and (
            queued_requests := queue.take_short(replica.description.max_batch)
        ):
            replica.run_express(queued_requests)
            self._express = queued_requests[0]
            self._requests_running += len(queued_requests)
            self.batches_running += 1
            self.budget.in_use += 1

    def on_long(self, queued_requests: Sequence[QueuedRequest]) -> None:
        self._long.add(queued_requests)

    def on_help_wanted(self, replica: Replica) -> None:
        self.budget.lending.add(replica, lambda: bool(self.queue or self.background))

    def on_lane_back(self) -> None:
        self._dispatch()

    def _run(self, replica: Replica, queued_requests: Sequence[QueuedRequest], is_the_last: bool) -> None:
        replica.run(queued_requests, is_the_last and not self.budget.in_use)
        if self.shedder:
            self.shedder.first_batches.on_run(replica, queued_requests[0])
        self.batches_running += 1
        self._requests_running += len(queued_requests)
        self.in_the_background += queued_requests[0].is_background
        self.budget.in_use += 1

    def _dispatch_the_background(self) -> None:
        while self.background and (replica := self._replica_for(is_suspect=False)):
            is_starved = not self.in_the_background and (
                time.monotonic() - max(self._yielded_at, self.background.first.queued_at)
                > _LONGEST_YIELD_SECONDS
            )
            if not is_starved and not (
                self.budget.in_use < self.budget.cores and self._idle_capacity.has_room()
            ):
                # Polling adds no work to clients' requests, whereas a notification from each of them would.
                self._idle_capacity_timer = self._idle_capacity_timer or self._loop.call_later(
                    _IDLE_CAPACITY_POLL_SECONDS, self._look_for_idle_capacity
                )
                return
            description = replica.description
            queued_requests = self.background.take(description.max_batch, False, description.batch_bytes)
            self._run(replica, queued_requests, not self.background)

    def _look_for_idle_capacity(self) -> None:
        self._idle_capacity_timer = None
        self._dispatch()

    def _wait_for_more(self, delay: float) -> bool:
        left = self.queue.first.queued_at + delay - time.monotonic()
        if left < 0.001 or self._refusal:
            return False
        if self._batch_timer:
            self._batch_timer.cancel()
        self._batch_timer = self._loop.call_later(left, self._dispatch)
        return True

    def _replica_for(self, is_suspect: bool) -> Replica | None:
        best = None
        for replica in () if self._is_held else self.pool.ready:
            if not replica.free_lanes or replica in self._reserved or (is_suspect and replica.running()):
                continue
            if best is None or replica.free_lanes > best.free_lanes:
                best = replica
        return best

    def on_results(
        self, replica: Replica, queued_requests: Sequence[QueuedRequest], results: Sequence[Result | None]
    ) -> None:
        self._reserved.discard(replica)
        self._long.discard(queued_requests)
        # An express batch is left out of the latency estimate, which is for the other lanes.
        if queued_requests[0] is self._express:
            self._express = None
            if answered := [
                queued for queued, result in zip(queued_requests, results, strict=True) if result
            ]:
                self._count(answered)
        elif self.shedder:
            self.shedder.on_batch(queued_requests, self.queue)
        if None in results:
            self._take_back(
                [queued for queued, result in zip(queued_requests, results, strict=True) if result is None]
            )
        if self.reservation:
            self.reservation.eviction_group.on_use()
        self.batches_running -= 1
        if queued_requests[0].is_background:
            self.in_the_background -= 1
            self._yielded_at = time.monotonic()
        self.budget.release()
        # Dispatching comes first, so that the lane is not idle while the replies are written.
        self._dispatch()
        # These counted towards the shares just now, since their clients are likely to ask again.
        self._requests_running -= len(queued_requests)
        for queued, result in zip(queued_requests, results, strict=True):
            if result is None:
                continue
            if result.status >= 500 and not queued.is_background and not queued.is_over:
                self.errors += 1
            if self.names_its_version:
                result.headers.append(self._version_header)
            queued.finish(result)

    def _take_back(self, queued_requests: Sequence[QueuedRequest]) -> None:
        for queued in queued_requests:
            queued.recall, queued.is_long = None, True
            if not queued.is_over:
                (self.background if queued.is_background else self.queue).put_back(queued)

    def on_piece(self, queued: QueuedRequest, piece: Result, hold: Callable[[bool], None]) -> None:
        if queued.hop:
            queued.hop.on_piece(piece)
        if queued.stream:
            queued.stream.put(piece.body)
        elif not queued.is_over:
            if self.names_its_version:
                piece.headers.append(self._version_header)
            stream = Stream(hold, functools.partial(self.abandon, queued), self._is_wanted_by_others)
            queued.finish(piece._replace(rest=stream))
            queued.stream = stream

    def _is_wanted_by_others(self) -> bool:
        return bool(self.queue) or self._is_held

    def on_ready(self, replica: Replica) -> None:
        self._lanes_of_a_worker = replica.free_lanes
        if self.reservation:
            self.reservation.on_loaded(replica)
        self.on_described(replica)
        self._dispatch()

    def on_described(self, replica: Replica) -> None:
        self.description = replica.description
        self._counters.count_reports(replica)
        for line in replica.description.news:
            if line not in self._news:
                self._news.add(line)
                EndpointLog(self.name).info(line)

    def on_stages(self, replica: Replica, totals: Mapping[str, float]) -> None:
        self._counters.count_stages(replica, totals)

    def builds(self) -> set[str]:
        """Returns the builds that the replicas run, or the last build that ran if no replica is ready."""
        running = {each.description.build for each in self.pool.ready}
        return running or ({self.description.build} if self.description else set())

    def on_lost(self, replica: Replica, cause: str, is_replaced: bool) -> None:
        """Retries each request of a lost replica once, alone, since any of them may have caused the crash.

        A request is not retried if it hung the worker, has begun to stream, or the model forbids retries.
        """
        self._restarts.inc(is_replaced)
        self._counters.forget(replica)
        if self.shedder:
            self.shedder.first_batches.on_lost(replica)
        batches, retry = replica.running(), replica.description.retry
        victims = sorted(
            (queued for queued_requests in batches for queued in queued_requests),
            key=lambda queued: -queued.queued_at,
        )
        self._reserved.discard(replica)
        self.budget.lending.borrowers.pop(replica, None)
        self._requests_running -= len(victims)
        for queued_requests in batches:
            self._long.discard(queued_requests)
        if self._express in victims:
            self._express = None
        for queued in victims:
            queued.recall = None
            if queued.is_suspect:
                self._fail(
                    queued, WorkerLost(f"a worker was lost running this request; on the retry it {cause}")
                )
            elif queued.stream or retry == "never" or queued in replica.hung:
                self._fail(queued, WorkerLost(f"the worker that was running this request {cause}"))
            elif not queued.is_over:
                queued.is_suspect = True
                self.queue.add(queued)
        self.batches_running -= len(batches)
        self.in_the_background -= sum(queued_requests[0].is_background for queued_requests in batches)
        self.budget.release(len(batches))
        self._dispatch()

    def on_failing(self) -> None:
        for queue in (self.queue, self.background):
            for queued in queue.waiting():
                queue.remove(queued)
                self._fail(queued, NotReady(f"{self.name} {self.pool.refusal or self._refusal}"))
