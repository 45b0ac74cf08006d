"""A deployment: one version of a model, with its queue and replicas."""

import asyncio
import time
from collections.abc import Callable, Sequence

from haizen.core.errors import DeadlineExceeded, HaizenError, NotReady, SetupError, WorkerLost
from haizen.core.messages import Request, Result
from haizen.core.predictor import Description
from haizen.core.settings import Limits
from haizen.host.quiet import say
from haizen.serving.cores import CoreBudget
from haizen.serving.metrics import Metrics
from haizen.serving.queue import Job, JobQueue
from haizen.serving.replica import Replica

_MAX_RESTART_DELAY = 30.0
# An idle replica that dies sooner than this after its start waits as long for its replacement.
_HEALTHY_LIFE = 1.0


class Deployment:
    def __init__(self, name: str, limits: Limits, budget: CoreBudget, metrics: Metrics) -> None:
        self.name = name
        self.description: Description | None = None
        self._limits, self._budget, self._metrics = limits, budget, metrics
        self._loop = asyncio.get_running_loop()
        self._queue = JobQueue(name, limits)
        self._replicas: list[Replica] = []
        self._reserved: set[Replica] = set()  # Each is running one suspect, and nothing else.
        self._supervisors: list[asyncio.Task[None]] = []
        self._batches_running = 0
        self._max_batch = 1
        self._refusal: str | None = "is still being prepared"

        self._batch_size = metrics.batch_size.labels(name)
        self._queue_seconds = metrics.queue_seconds.labels(name)
        self._restarts = metrics.restarts.labels(name)
        metrics.queue_requests.labels(name).set_function(lambda: len(self._queue))
        metrics.queue_bytes.labels(name).set_function(lambda: self._queue.bytes)
        metrics.workers.labels(name).set_function(lambda: len(self._replicas))

    @property
    def state(self) -> str:
        if self._replicas:
            return "ready"
        return "preparing" if self.description is None else "restarting"

    async def start(self, new_replica: Callable[[], Replica], count: int) -> None:
        for _ in range(count):
            replica = await self._start_replica(new_replica())
            self._supervisors.append(asyncio.create_task(self._supervise(replica, new_replica)))

    async def stop(self) -> None:
        """Ends the replicas at once. Let requests in flight finish first."""
        self._refusal = "is shutting down"
        for supervisor in self._supervisors:
            supervisor.cancel()
        await asyncio.gather(*self._supervisors, return_exceptions=True)
        replicas, self._replicas = self._replicas, []
        for replica in replicas:
            await replica.stop()
            self._requeue_victims(replica, "was stopped")
        self._fail_waiting()

    def check_room(self, size: int) -> None:
        """Raises what `submit` would, so that a body need not be read only to be refused."""
        if self._refusal:
            raise NotReady(f"{self.name} {self._refusal}")
        self._queue.check_room(size)

    def submit(self, request: Request, timeout: float) -> Job:
        self.check_room(len(request.body))
        job = Job(request, self._loop.create_future(), time.monotonic())
        job.deadline = self._loop.call_later(timeout, self._expire, job, timeout)
        self._queue.add(job)
        self._dispatch()
        return job

    def abandon(self, job: Job, error: HaizenError) -> None:
        """Fail a job now, and spend no more work on it than can be helped."""
        if job.result.done():
            return
        if job.recall:
            job.recall(job)
        else:
            self._queue.remove(job)
        _finish(job, error)
        self._dispatch()  # It may have been a suspect that held the queue back.

    def _expire(self, job: Job, timeout: float) -> None:
        where = "running" if job.recall else "waiting in the queue"
        self.abandon(job, DeadlineExceeded(f"no answer within {timeout:g} s; the request was still {where}"))

    def _dispatch(self) -> None:
        """Never wait idle: a batch is whatever queued up while the lanes were busy."""
        queue, budget = self._queue, self._budget
        while queue and (replica := self._replica_for_next()):
            if self._batches_running and budget.in_use >= budget.cores:
                budget.wait_for_a_core(self._dispatch)
                return
            if queue.next_is_suspect:
                self._reserved.add(replica)
            jobs = queue.take(1 if queue.next_is_suspect else self._max_batch)
            replica.run(jobs, not queue and not budget.in_use)
            self._batches_running += 1
            budget.in_use += 1
            self._batch_size.observe(len(jobs))
            self._queue_seconds.observe(time.monotonic() - jobs[0].queued_at)

    def _replica_for_next(self) -> Replica | None:
        best = None
        for replica in self._replicas:
            if not replica.free_lanes or replica in self._reserved:
                continue
            if self._queue.next_is_suspect and replica.running():
                continue
            if best is None or replica.free_lanes > best.free_lanes:
                best = replica
        return best

    def _on_results(self, replica: Replica, jobs: Sequence[Job], results: Sequence[Result]) -> None:
        self._reserved.discard(replica)
        self._batches_running -= 1
        self._budget.release()
        self._dispatch()  # Before the replies, so that the lane does not idle while they are written.
        for job, result in zip(jobs, results, strict=True):
            _finish(job, result)

    async def _start_replica(self, replica: Replica) -> Replica:
        try:
            self.description = await replica.start(self._on_results)
        except BaseException:
            await replica.stop()
            raise
        self._metrics.build.labels(self.name, self.description.build).set(1)
        self._max_batch = self.description.max_batch
        self._refusal = None
        self._replicas.append(replica)
        self._dispatch()
        return replica

    async def _supervise(self, replica: Replica, new_replica: Callable[[], Replica]) -> None:
        while True:
            started = time.monotonic()
            cause = await replica.ended()
            say(f"{self.name}: a worker {cause}; starting another")
            self._restarts.inc()
            self._replicas.remove(replica)
            was_busy = bool(replica.running())
            self._requeue_victims(replica, cause)
            # Unprovoked and at once: do not spin on a worker that cannot stay up.
            delay = 0.0 if was_busy or time.monotonic() - started > _HEALTHY_LIFE else _HEALTHY_LIFE
            replica = await self._replace(new_replica, delay)

    async def _replace(self, new_replica: Callable[[], Replica], delay: float) -> Replica:
        failures = 0
        while True:
            await asyncio.sleep(delay)
            try:
                return await self._start_replica(new_replica())
            except (SetupError, OSError) as error:
                failures += 1
                delay = min(0.25 * 2 ** min(failures, 10), _MAX_RESTART_DELAY)
                say(f"{self.name}: cannot start a worker, trying again in {delay:g} s: {error}")
                if failures > 1 and not self._replicas:
                    self._refusal = f"has no worker: {error}"
                    self._fail_waiting()

    def _requeue_victims(self, replica: Replica, cause: str) -> None:
        """Any of them may be the cause, so each gets one more try, alone."""
        batches = replica.running()
        self._reserved.discard(replica)
        for job in sorted((job for jobs in batches for job in jobs), key=lambda job: -job.queued_at):
            job.recall = None
            if job.is_suspect:
                _finish(job, WorkerLost(f"a worker was lost running this request; on the retry it {cause}"))
            elif not job.result.done():
                job.is_suspect = True
                self._queue.add(job)
        self._batches_running -= len(batches)
        self._budget.release(len(batches))
        self._dispatch()

    def _fail_waiting(self) -> None:
        for job in self._queue.waiting():
            self._queue.remove(job)
            _finish(job, NotReady(f"{self.name} {self._refusal}"))


def _finish(job: Job, outcome: Result | HaizenError) -> None:
    if job.deadline:
        job.deadline.cancel()
    if job.result.done():
        return
    if isinstance(outcome, HaizenError):
        job.result.set_exception(outcome)
    else:
        job.result.set_result(outcome)
