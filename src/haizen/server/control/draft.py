"""One change to an endpoint, from its first snapshot to its commit.

A change warms what it needs, and only then replaces the record. If the record has changed meanwhile, it is
edited again. So no change waits for another, a failed one leaves nothing, and one that was acknowledged is on
the disk.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable

from msgspec.structs import replace

from haizen.core.errors import Conflict, HaizenError
from haizen.server.control.compatibility import Compare, another_kind
from haizen.server.control.deploys import Deploy
from haizen.server.control.reconciler import Deployments
from haizen.server.control.records import Records
from haizen.server.control.restarts import with_files_as_they_are
from haizen.server.models.artifact_store import ArtifactStore
from haizen.server.scheduler.deployment import Deployment
from haizen.server.state.records import EndpointRecord, Snapshot, VersionRecord, snapshots_of

# An edit may run several times, each time on the newest record.
Edit = Callable[[EndpointRecord], EndpointRecord]


class Overtaken(Conflict):
    """A later change to the endpoint has made this one pointless."""

    def __init__(self, name: str) -> None:
        super().__init__(f"{name} was deployed or undeployed again meanwhile, so this deploy is dropped")


@contextlib.asynccontextmanager
async def drafting(
    records: Records, name: str, source: str | None = None, began: int | None = None
) -> AsyncIterator["Draft"]:
    """Yields a draft, and discards whatever it has not committed when the block ends.

    With a `source`, the draft is listed as a deploy of that source. If the change has already had to wait,
    `began` is the `time.monotonic_ns` at which it was asked for.
    """
    draft, deploys = Draft(records, name, began or time.monotonic_ns()), records.reconciler.deploys
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(draft.close)
        if source is None:
            yield draft
            return
        deploys.failed.pop(name, None)
        deploy = draft.deploy = stack.enter_context(deploys.tracking(name, source))
        try:
            yield draft
        except HaizenError as error:
            if not isinstance(error, Overtaken) and records.last_deploy.get(name, 0) < draft.began:
                deploys.fail(deploy, error)
            raise
        deploys.succeed(deploy)


class Draft:
    def __init__(self, records: Records, name: str, began: int) -> None:
        self._records, self._reconciler, self.name = records, records.reconciler, name
        self.deploy = Deploy(name, "")
        self.began = began
        self._warm: Deployments = {}
        self._claimed: list[str] = []

    def claim(self, model: Snapshot) -> Snapshot:
        """Takes charge of a new snapshot, which `close` drops unless a record names it by then."""
        self._claimed.append(model.id)
        return model

    async def warm(self, version: VersionRecord) -> Deployment:
        deployment = self._warm[version.model.id] = await self._reconciler.warm(self.name, version)
        return deployment

    async def close(self) -> None:
        try:
            await asyncio.gather(*map(self._reconciler.discard, self._warm.values()))
        finally:
            self._records.snapshots.release(self._claimed)

    async def put(self, edit: Edit) -> EndpointRecord:
        """Warms what a source's edit needs, and commits the edit in memory only."""
        while True:
            if self._records.last_override.get(self.name, 0) > self.began:
                raise Overtaken(self.name)
            record = edit(self._records.get_or_new(self.name))
            if not await self._warmed_one(record, passes_over=False):
                self._records.put(replace(record, changed=time.time()), self._warm)
                return record

    async def save(
        self, edit: Edit, compare: Compare | None, may_create: bool = False, starts_nothing: bool = False
    ) -> EndpointRecord:
        """Commits the edit to the state. It refuses a version in which `compare` finds a conflict."""
        records, name, durable = self._records, self.name, set[str]()
        store, snapshots = records.store, records.snapshots
        files = followed = records.get_or_new(name).declared
        # Among several fronts, only one whose own source made the record is sure to have its files.
        if store and followed and not (store.is_shared and records.is_saved(name)):
            files = await asyncio.to_thread(with_files_as_they_are, followed, store.is_shared)
        while True:
            before = records.get_or_new(name) if may_create else records.get(name)
            after = edit(before)
            if not starts_nothing and await self._warmed_one(
                after, passes_over=after.traffic == before.traffic
            ):
                continue
            if compare:
                self._check_that_clients_fit(before, after, compare)
            if isinstance(snapshots, ArtifactStore):
                known = {*durable, *snapshots_of(records.saved.get(name))}
                new = (e.model for e in after.versions if e.model.id not in known)
                if model := next(filter(snapshots.is_temporary, new), None):
                    await snapshots.make_durable(model)
                    durable.add(model.id)
                    continue
                # Once several versions may be addressed, each goes by its number.
                after = replace(
                    after, versions=tuple(replace(e, has_its_own_name=False) for e in after.versions)
                )
            declared = files if after.declared == followed else after.declared
            if await records.save(
                after := replace(after, changed=time.time(), declared=declared), self._warm
            ):
                return after

    async def _warmed_one(self, record: EndpointRecord, passes_over: bool) -> bool:
        if missing := self._reconciler.missing(record, self._warm, passes_over):
            await self.warm(missing[0])
        return bool(missing)

    def _check_that_clients_fit(
        self, before: EndpointRecord, after: EndpointRecord, compare: Compare
    ) -> None:
        name, serving, canary = self.name, before.traffic.serving, after.traffic.canary
        running = (self._records.deployment(name, number) for number in serving)
        present = [each.description for each in running if each and each.description]
        for number in (each for each in after.traffic.serving if each not in serving):
            new = self._warm.get(after.numbered(number).model.id) or self._records.deployment(name, number)
            if not (new and new.description):
                continue
            # A canary with an error limit gets the mild check, since it rolls back if clients need a form
            # that it lacks.
            is_judged = canary and canary.version == number and canary.errors is not None
            its_own = another_kind if is_judged else compare
            for conflict in filter(None, (its_own(old, new.description) for old in present)):
                raise Conflict(
                    f"version {number} of {name} {conflict}, so requests that work now would fail; "
                    "deploy it under another name, or insist with --force (in the API, `force`)"
                )
