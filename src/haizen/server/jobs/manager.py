"""A server's batch jobs. They run one at a time, each on workers of its own that yield to live requests."""

import asyncio
import dataclasses
import functools
import secrets
import time
from collections.abc import Callable
from pathlib import Path

import msgspec
from msgspec.structs import replace

from haizen.artifacts.kinds import is_fetched
from haizen.artifacts.objects import anchored, is_remote
from haizen.artifacts.relative import located
from haizen.core.errors import BadInput, Conflict, HaizenError, NotFound, SetupError
from haizen.core.model_spec import PATH_KEYS, ModelSpec
from haizen.core.redaction import text_without_url_secrets
from haizen.core.specs import BatchOptions
from haizen.host.files import cache_key
from haizen.host.log import log
from haizen.server.jobs.batch.messages import EVERY_RECORD_FAILED, Order, Progress
from haizen.server.jobs.run import answerer_of, run_job
from haizen.server.models.artifact_store import ArtifactStore
from haizen.server.scheduler.server import Server
from haizen.server.state.base import State, StateUnavailable
from haizen.server.state.records import JobRecord, JobState, Labels, Snapshot

KIND = "job"
# A worker this nice gets about a tenth of a core that others want, and so may take ten times as long.
_NICENESS = _SLOWDOWN = 10
_RETRY_SECONDS = 0.5


def _identity(model: Snapshot) -> str:
    """Returns a key that two snapshots of one local model share, so that repeating a job resumes it."""
    if is_fetched(model.spec.source):
        return model.id
    return cache_key(msgspec.json.encode(replace(model.spec, timeout=None)), model.fingerprint)


def _anchored(options: BatchOptions) -> BatchOptions:
    """Makes the job's paths absolute, since the server may next start in another folder."""
    for address in (options.input, options.output):
        if "://" in address and not is_remote(address):
            raise BadInput(
                f"a job's input and output are paths, s3:// or gs://; got {address.partition(':')[0]}://"
            )
    return replace(options, input=anchored(options.input), output=anchored(options.output))


def _ended(job: JobRecord, state: JobState, error: str) -> JobRecord:
    return job if job.is_over else replace(job, state=state, error=error, ended=time.time())


class Jobs:
    def __init__(self, server: Server, store: State, artifact_store: ArtifactStore) -> None:
        self._server, self._store, self._artifact_store = server, store, artifact_store
        self.records: dict[str, JobRecord] = {}
        self._task: asyncio.Task[bool] | None = None
        self._running = ""  # The job that the task has marked as running.
        self._progress: Progress | None = None  # The latest progress of the running job.
        self._asked_here: set[str] = set()
        artifact_store.holders.append(
            lambda: [j.model.id for j in self.records.values() if j.state != "succeeded"]
        )

    def read(self) -> None:
        self.records = self._store.all(KIND, JobRecord)

    def record(self, id_: str) -> JobRecord:
        if id_ not in self.records:
            raise NotFound(f"there is no job {id_[:100]!r}")
        return self.records[id_]

    async def create(
        self,
        name: str,
        model: Snapshot | ModelSpec,
        options: BatchOptions,
        layout: str,
        labels: Labels | None,
        id_: str,
    ) -> JobRecord:
        """Queues a new job.

        A model that is given as a spec is snapshotted and compiled when the job starts.
        """
        options = _anchored(options)
        if isinstance(model, ModelSpec):
            model = replace(model, **located({key: getattr(model, key) for key in PATH_KEYS}, Path.cwd()))
        kept = model if isinstance(model, Snapshot) else await self._awaiting_snapshot(model)
        job = JobRecord(id_ or secrets.token_hex(6), name, kept, options, layout, labels or {})

        def new() -> JobRecord:
            if job.id in self.records:
                raise Conflict(f"there is already a job {job.id!r}")
            return job

        with self._artifact_store.holding(kept):
            await self._artifact_store.make_durable(kept)
            return await self._queue(new)

    async def _awaiting_snapshot(self, spec: ModelSpec) -> Snapshot:
        return Snapshot("", spec, None)

    async def resume(self, id_: str) -> JobRecord:
        def again() -> JobRecord:
            if (job := self.record(id_)).state not in ("failed", "cancelled"):
                raise Conflict(
                    f"the job {id_} is {job.state}; only one that failed or was cancelled can resume"
                )
            return replace(job, state="queued", error="", ended=None)

        return await self._queue(again)

    async def _queue(self, make: Callable[[], JobRecord]) -> JobRecord:
        def with_its_output_free() -> JobRecord:
            job = make()
            for other in self.records.values():
                if not other.is_over and not job.layout and other.options.output == job.options.output:
                    raise Conflict(f"the job {other.id} is already writing {job.options.output}")
            return job

        await self._store.refresh()
        job = await self._put(with_its_output_free)
        self._asked_here.add(job.id)
        self.go_on()
        return job

    async def cancel(self, id_: str) -> JobRecord:
        """Cancels a job. The output that it has written stays."""
        await self._store.refresh()
        if not self.record(id_).is_over:
            await self._put(lambda: _ended(self.record(id_), "cancelled", ""))
            if task := self._stop(id_):
                await asyncio.wait([task])
        return self.record(id_)

    def _stop(self, id_: str) -> "asyncio.Task[bool] | None":
        if self._running != id_ or not self._task:
            return None
        self._running = ""
        self._task.cancel()
        return self._task

    async def delete(self, id_: str) -> None:
        """Deletes an ended job's record. Its output stays."""
        await self._store.refresh()
        while (job := self.record(id_)).is_over:
            if await self._store.swap(KIND, id_, None):
                del self.records[id_]
                self._asked_here.discard(id_)
                self._artifact_store.release()
                return
        raise Conflict(f"the job {id_} is {job.state}; cancel it first")

    async def _put(self, make: Callable[[], JobRecord]) -> JobRecord:
        """Stores the record that `make` returns. `make` may run several times, each on the newest records."""
        while not await self._store.swap(KIND, (job := make()).id, job):
            pass
        self.records[job.id] = job
        return job

    def go_on(self) -> None:
        if not self._task and not all(job.is_over for job in self.records.values()):
            self._task = self._server.in_the_background(self._run_the_next())
            self._task.add_done_callback(self._on_done)

    def _on_done(self, task: "asyncio.Task[bool]") -> None:
        self._task = None
        if not self._server.is_stopping and (task.cancelled() or task.result()):
            self.go_on()

    async def _run_the_next(self) -> bool:
        """Runs the first unfinished job that this front can take, and returns whether there was one."""
        for job in [job for job in self.records.values() if not job.is_over]:
            run = functools.partial(self._run, job.id)
            # Two jobs that were accepted at the same moment may name one output, so they share a lease.
            durable_task = f"job {job.id if job.layout else cache_key(job.options.output)}"
            if await self._is_for_this_front(job) and await self._store.alone(durable_task, run):
                return True
        return False

    async def _is_for_this_front(self, job: JobRecord) -> bool:
        return True

    async def _run(self, id_: str) -> None:
        """Runs a job.

        If the server stops, the record stays "running", so the job resumes at the next start.
        """

        def marked() -> JobRecord:
            return job if (job := self.record(id_)).is_over else replace(job, state="running")

        self._progress = None
        try:
            if (await self._put(marked)).is_over:
                return
            self._running = id_
            await self._work(id_)
        except StateUnavailable:
            raise
        except Exception as error:
            problem = str(error) if isinstance(error, HaizenError) else repr(error)
            await self._end(id_, "failed", text_without_url_secrets(problem))
        else:
            await self._end(id_, "succeeded", "")
        finally:
            self._running = ""

    def _with_its_progress(self, id_: str) -> JobRecord:
        job, now = self.record(id_), self._progress
        return (
            replace(job, done=now.done, failed=now.failed, total=now.total, notices=now.notices)
            if now
            else job
        )

    async def _end(self, id_: str, state: JobState, error: str) -> None:
        def ended() -> JobRecord:
            return _ended(self._with_its_progress(id_), state, error)

        if id_ not in self.records:  # Another front has deleted the job.
            return
        job = ended()
        log.info(f"job {id_} {state}: {error or f'{job.done:,} done, {job.failed:,} bad'}")
        while True:
            try:
                await self._put(ended)
            except StateUnavailable:
                # This retries until the lease ends, because a job whose end is not stored would run again.
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            except HaizenError as problem:
                self.records[id_] = job
                log.warning(f"job {id_}: {problem}")
            else:
                self._artifact_store.release()
            return

    async def _work(self, id_: str) -> None:
        job, server = self.records[id_], self._server
        if not job.model.id:
            kept = await self._artifact_store.keep(job.name, job.model.spec)
            try:
                job = await self._put(lambda: replace(self.record(id_), model=kept))
            finally:
                self._artifact_store.release([kept.id])

        def on_progress(now: Progress) -> None:
            self._progress = now
            if id_ in self.records:
                self.records[id_] = self._with_its_progress(id_)

        limits = dataclasses.replace(server.limits, hang_timeout=server.limits.hang_timeout * _SLOWDOWN)
        private = server.private(limits, _NICENESS)
        try:
            deployment, scaling = private.detached(job.name), job.model.spec.scaling()
            await self._artifact_store.start(
                private, job.model, deployment, scaling and scaling.at_its_most()
            )
            await run_job(
                Order(job.options, _identity(job.model), job.layout, job.labels, job.id),
                answerer_of(deployment),
                on_progress,
                _NICENESS,
            )
            if self._progress and self._progress.failed == self._progress.done:
                raise SetupError(EVERY_RECORD_FAILED)
        finally:
            await private.stop()
