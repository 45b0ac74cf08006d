"""Jobs among several fronts. Any front that has a job's files may run it, and all can see and cancel it."""

import asyncio
import contextlib
import glob
import os

from haizen.artifacts.kinds import is_a_path
from haizen.artifacts.relative import file_in
from haizen.core.model_spec import ModelSpec
from haizen.server.jobs.manager import KIND, Jobs
from haizen.server.models.fingerprint import fingerprint
from haizen.server.state.base import StateUnavailable
from haizen.server.state.records import JobRecord, Snapshot

_PROGRESS_SECONDS = 1


def _has_its_files(job: JobRecord) -> bool:
    source = "" if job.model.id else job.model.spec.source
    paths = [each for each in (job.options.input, file_in(source)) if each and is_a_path(each)]
    if not all(os.path.lexists(path) or any(glob.iglob(path, recursive=True)) for path in paths):  # noqa: PTH207
        return False
    return bool(job.model.id) or _contents_of(job.model.spec) == job.model.fingerprint


def _contents_of(spec: ModelSpec) -> str:
    """Digests the files' contents, since another front may have another model at the same path."""
    return fingerprint(spec.order("model"), of_every_file=False, by_contents=True)


class SharedJobs(Jobs):
    def read(self) -> None:
        super().read()
        self._store.watch(KIND, self._on_change)

    def _on_change(self, id_: str) -> None:
        if job := self._store.get(KIND, id_, JobRecord):
            self.records[id_] = job
        else:
            self.records.pop(id_, None)
        if not job or job.state != "running":
            self._stop(id_)

    async def _awaiting_snapshot(self, spec: ModelSpec) -> Snapshot:
        return Snapshot("", spec, None, await asyncio.to_thread(_contents_of, spec))

    async def _is_for_this_front(self, job: JobRecord) -> bool:
        """The front that accepted a job runs it even without its files, so that it fails with an error."""
        return job.id in self._asked_here or await asyncio.to_thread(_has_its_files, job)

    async def _work(self, id_: str) -> None:
        reporting = asyncio.create_task(self._report(id_))
        try:
            await super()._work(id_)
        finally:
            reporting.cancel()

    async def _report(self, id_: str) -> None:
        while True:
            await asyncio.sleep(_PROGRESS_SECONDS)
            job, stored = self.records.get(id_), self._store.get(KIND, id_, JobRecord)
            if job and stored and job.done != stored.done:
                with contextlib.suppress(StateUnavailable):
                    await self._store.swap(KIND, id_, job)
