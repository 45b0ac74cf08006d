"""A server's batch jobs. They run one at a time, each on workers of its own that yield to live requests."""

import asyncio
import dataclasses
import secrets
import time

import msgspec
from msgspec.structs import replace

from haizen.batch.wire import Order, Progress
from haizen.core.errors import Conflict, HaizenError, NotFound, SetupError
from haizen.core.specs import BatchOptions, Spec
from haizen.host.files import cache_key
from haizen.host.quiet import say
from haizen.serving.job_run import run_job
from haizen.serving.models import Models
from haizen.serving.records import JobRecord, JobState, Kept, Labels
from haizen.serving.server import Server
from haizen.serving.shelf import Shelf
from haizen.serving.store import Store

KIND = "job"
# A worker this nice gets about a tenth of a core that others want, and so may take ten times as long.
_NICENESS = _SLOWDOWN = 10


def _identity(model: Kept) -> str:
    """The same for two copies of one local model, so that asking for a job again resumes it."""
    is_remote = "://" in model.spec.source or model.spec.source.startswith("hf:")
    return model.id if is_remote else cache_key(msgspec.json.encode(model.spec), model.fingerprint)


class Jobs:
    def __init__(self, server: Server, store: Store, shelf: Shelf, models: Models) -> None:
        self._server, self._store, self._shelf, self._models = server, store, shelf, models
        self.records: dict[str, JobRecord] = {}
        self._running: tuple[str, asyncio.Task[None]] | None = None
        shelf.holders.append(lambda: [j.model.id for j in self.records.values() if j.state != "succeeded"])

    def read(self) -> None:
        self.records = self._store.all(KIND, JobRecord)

    def record(self, id_: str) -> JobRecord:
        if id_ not in self.records:
            raise NotFound(f"there is no job {id_[:100]!r}")
        return self.records[id_]

    def create(
        self,
        name: str,
        model: Kept | Spec,
        options: BatchOptions,
        layout: str,
        labels: Labels | None,
        id_: str,
    ) -> JobRecord:
        """A Spec is kept, and compiled, when the job's turn comes."""
        kept = model if isinstance(model, Kept) else Kept("", model, None)
        job = JobRecord(id_ or secrets.token_hex(6), name, kept, options, layout, labels or {})
        if job.id in self.records:
            raise Conflict(f"there is already a job {job.id!r}")
        return self._queue(job)

    def resume(self, id_: str) -> JobRecord:
        if (job := self.record(id_)).state not in ("failed", "cancelled"):
            raise Conflict(f"the job {id_} is {job.state}; only one that failed or was cancelled can resume")
        return self._queue(replace(job, state="queued", error="", ended=None))

    def _queue(self, job: JobRecord) -> JobRecord:
        for other in self.records.values():
            if not other.is_over and not job.layout and other.options.output == job.options.output:
                raise Conflict(f"the job {other.id} is already writing {job.options.output}")
        self._put(job)
        self.go_on()
        return job

    async def cancel(self, id_: str) -> JobRecord:
        """What it has written stays."""
        if not (job := self.record(id_)).is_over:
            self._put(replace(job, state="cancelled", ended=time.time()))
            if self._running and self._running[0] == id_:
                self._running[1].cancel()
                await asyncio.wait([self._running[1]])
        return self.record(id_)

    def delete(self, id_: str) -> None:
        """Its output stays."""
        if not (job := self.record(id_)).is_over:
            raise Conflict(f"the job {id_} is {job.state}; cancel it first")
        self._store.delete(KIND, id_)
        del self.records[id_]
        self._shelf.release()

    def _put(self, job: JobRecord) -> None:
        self._store.put(KIND, job.id, job)
        self.records[job.id] = job

    def go_on(self) -> None:
        waiting = next((job for job in self.records.values() if not job.is_over), None)
        if waiting and not self._running:
            task = self._server.in_the_background(self._run(waiting.id))
            self._running = waiting.id, task
            task.add_done_callback(self._on_done)

    def _on_done(self, task: "asyncio.Task[None]") -> None:
        self._running = None
        if not self._server.is_stopping:
            self.go_on()

    async def _run(self, id_: str) -> None:
        """If the server stops, the record stays as it is, and so the job resumes at the next start."""
        try:
            self._put(replace(self.records[id_], state="running"))
            await self._work(id_)
        except Exception as error:
            self._end(id_, "failed", str(error) if isinstance(error, HaizenError) else repr(error))
        else:
            self._end(id_, "succeeded", "")

    def _end(self, id_: str, state: JobState, error: str) -> None:
        self.records[id_] = job = replace(self.records[id_], state=state, error=error, ended=time.time())
        say(f"job {id_} {state}: {error or f'{job.done:,} done, {job.failed:,} bad'}")
        try:
            self._put(job)
        except HaizenError as problem:
            say(f"warning: job {id_}: {problem}")
        else:
            self._shelf.release()

    async def _work(self, id_: str) -> None:
        job, server = self.records[id_], self._server
        if not job.model.id:
            kept = await self._shelf.keep(job.name, job.model.spec)
            try:
                self._put(job := replace(self.records[id_], model=kept))
            finally:
                self._shelf.release([kept.id])

        def on_progress(now: Progress) -> None:
            self.records[id_] = replace(self.records[id_], done=now.done, failed=now.failed, total=now.total)

        private = server.private(
            dataclasses.replace(server.limits, hang_timeout=server.limits.hang_timeout * _SLOWDOWN)
        )
        private.niceness = _NICENESS
        try:
            order, deployment = job.model.order(job.name, self._shelf.folder), private.detached(job.name)
            scaling = job.model.spec.scaling()
            try:
                await self._models.on(private).start_one(order, deployment, scaling and scaling.at_its_most())
            except OSError as error:
                raise SetupError(str(error)) from None
            await run_job(
                Order(job.options, _identity(job.model), job.layout, job.labels, job.id),
                deployment,
                on_progress,
                _NICENESS,
            )
        finally:
            await private.stop()
