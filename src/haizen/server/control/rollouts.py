"""Change the stored endpoints, and keep the live ones in step.

A change warms what it needs, and only then swaps the record and routes. If the record has changed meanwhile,
it is edited again. So no change waits for another, a failed one leaves nothing, and one that was acknowledged
is on the disk.
"""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Callable, Mapping

import msgspec
from msgspec.structs import replace

from haizen.core.errors import BadInput, Conflict, HaizenError, NotFound
from haizen.core.model_spec import ModelSpec
from haizen.core.specs import Declaration, NewVersion, Version, checked_name
from haizen.core.strict import hint
from haizen.host.log import EndpointLog, log
from haizen.server.control import changes
from haizen.server.control.adoption import Adoptions
from haizen.server.control.compatibility import Compare, another_kind
from haizen.server.control.running import Deployments, Running
from haizen.server.models.artifact_store import ArtifactStore
from haizen.server.models.declared import declared, has_followed, refreshed
from haizen.server.models.loader import Models
from haizen.server.scheduler.deployment import Deployment
from haizen.server.scheduler.server import Server
from haizen.server.state.base import SnapshotIsGone, State
from haizen.server.state.records import EndpointRecord, Snapshot

KIND = "endpoint"
_RETRY_SECONDS = 5.0

# It may run several times, each on the newest record.
Edit = Callable[[EndpointRecord], EndpointRecord]


class Rollouts:
    def __init__(self, server: Server, store: State, artifact_store: ArtifactStore, models: Models) -> None:
        self.server, self.store, self._artifact_store, self._models = server, store, artifact_store, models
        self.records: dict[str, EndpointRecord] = {}
        self.running = Running(server, artifact_store, models, self._roll_back)
        self.failures = self.running.failures
        self.adoptions = Adoptions(server, artifact_store, models)
        self.adopt = self.adoptions.adopt
        self.awaits_every_one = True  # For readiness, even a stored endpoint that would not start.
        self._tickets = itertools.count()
        self._last_ticket: dict[str, int] = {}  # Of each endpoint's last deploy or undeploy to take effect.
        self._rolling_back: set[str] = set()
        artifact_store.holders.append(self._kept_ids)

    def _kept_ids(self) -> list[str]:
        records = (*self.records.values(), *self.adoptions.records())
        return [each.model.id for record in records for each in record.versions]

    def read(self) -> list[str]:
        """Takes on the stored endpoints, which answer 503 until each of the names returned is `restore`d."""
        for name, record in self.store.all(KIND, EndpointRecord).items():
            if name in self.server.endpoints:
                self.adoptions.shadowed[name] = record
                log.warning(f"the stored endpoint {name} is not served, since the command line has its name")
            else:
                self.take_on(record, is_awaited=True)
        return list(self.records)

    def take_on(self, record: EndpointRecord, is_awaited: bool) -> None:
        """One that is stored already. Nothing starts, and no traffic moves."""
        self.records[record.name] = record
        self.server.stored.add(record.name)
        if record.traffic.serving and record.name not in self.server.endpoints:
            self.server.add(record.name).is_awaited = is_awaited

    async def restore(self, name: str) -> None:
        """A version that will not start is passed over, so that a later change can still mend it."""
        async with self.running.warming() as warm:
            while (record := self.records.get(name)) and (
                missing := self.running.missing(record, warm, True)
            ):
                version = missing[0]
                try:
                    warm[version.model.id] = await self.running.start(name, version)
                except HaizenError as error:
                    self.failures[version.model.id] = str(error)
                    EndpointLog(name).warning(f"version {version.number} is passed over: {error}")
            if record:
                self.running.follow(record, warm)
                if self.running.is_stuck(record) and (endpoint := self.server.endpoints.get(name)):
                    endpoint.is_awaited = self.awaits_every_one  # It goes on answering 503.

    def record(self, name: str) -> EndpointRecord:
        if name in self.records:
            return self.records[name]
        if adopted := self.adoptions.pending.get(name):
            return adopted.record
        raise self._unknown(name)

    def _record_or_new(self, name: str) -> EndpointRecord:
        is_known = name in self.records or name in self.adoptions.pending
        return self.record(name) if is_known else EndpointRecord(checked_name(name))

    def _unknown(self, name: str) -> NotFound:
        known = {*self.records, *self.server.endpoints}
        return NotFound(
            f"there is no endpoint named {name[:100]!r}; {hint(name, sorted(known), 'endpoints')}"
        )

    def exists(self, name: str) -> bool:
        return name in self.records or name in self.server.endpoints

    def deployment(self, name: str, number: int) -> Deployment | None:
        adopted = self.adoptions.pending.get(name)
        if adopted and adopted.record.last_number == number:
            return adopted.deployment
        versions = self.records[name].versions if name in self.records else ()
        return next((self.running.deployment(name, each) for each in versions if each.number == number), None)

    async def deploy(
        self, name: str, wish: NewVersion, compare: Compare | None = another_kind
    ) -> EndpointRecord:
        def edit(model: Snapshot, record: EndpointRecord) -> EndpointRecord:
            record = changes.with_version(record, model, wish.alias)
            return changes.placed(record, record.last_number, wish, wish.sticky)

        return await self.add_model(name, wish.alone(), edit, compare)

    async def add_model(
        self,
        name: str,
        spec: ModelSpec,
        edit: Callable[[Snapshot, EndpointRecord], EndpointRecord],
        compare: Compare | None = another_kind,
    ) -> EndpointRecord:
        return await self._with_models(
            name, {"": spec}, lambda kept, record: edit(kept[""], record), {}, compare
        )

    async def declare(
        self,
        name: str,
        declaration: Declaration,
        only_if_changed: bool = False,
        then: Edit = lambda r: r,
        compare: Compare | None = another_kind,
    ) -> EndpointRecord:
        """A version whose settings and local files are as they were stays as it is."""
        if declaration.versions and declaration.alone() != ModelSpec():
            raise BadInput(f"{name} has versions, so each model's settings belong under its own version")
        wishes = declaration.versions or {"": Version(**msgspec.structs.asdict(declaration.alone()))}
        specs = {alias: wish.alone() for alias, wish in wishes.items()}
        marks = {alias: await self._artifact_store.fingerprint(name, spec) for alias, spec in specs.items()}
        now = await asyncio.to_thread(declared, declaration, specs.values(), self.store.is_shared)
        if only_if_changed and has_followed(self.records.get(name), now):
            EndpointLog(name).info("its declaration is unchanged, so it is served as it was last deployed")
            return self.records[name]
        await self.adopt(name)
        before = self._record_or_new(name)
        same = {
            each.alias: each.model
            for each in before.versions
            if (each.model.spec, each.model.fingerprint) == (specs.get(each.alias), marks.get(each.alias))
            and each.model.copy
            and not each.model.spec.refresh
        }

        def edit(kept: Mapping[str, Snapshot], record: EndpointRecord) -> EndpointRecord:
            if only_if_changed and has_followed(
                record, now
            ):  # Another front has started with the same words.
                return record
            versions = {alias: (kept[alias], wish) for alias, wish in wishes.items()}
            return then(replace(changes.as_declared(record, versions, declaration.sticky), declared=now))

        return await self._with_models(name, specs, edit, same, compare)

    async def _with_models(
        self,
        name: str,
        specs: Mapping[str, ModelSpec],
        edit: Callable[[Mapping[str, Snapshot], EndpointRecord], EndpointRecord],
        already_kept: Mapping[str, Snapshot],
        compare: Compare | None,
    ) -> EndpointRecord:
        ticket = next(self._tickets)

        def edit_in_turn(record: EndpointRecord) -> EndpointRecord:
            if self._last_ticket.get(name, -1) > ticket:
                raise Conflict(
                    f"{name} was deployed or undeployed again meanwhile, so this deploy is dropped"
                )
            return edit(kept, record)

        async with contextlib.AsyncExitStack() as held:
            await self.adopt(checked_name(name))
            for spec in specs.values():
                spec.order(name), spec.scaling()
            # A mistake in the weights is told before a compile that may take minutes.
            drafts = {alias: Snapshot(f"draft {alias}", spec, None) for alias, spec in specs.items()}
            edit(drafts, self._record_or_new(name))
            kept = dict(already_kept)
            for alias in [alias for alias in specs if alias not in kept]:
                try:
                    kept[alias] = await self._artifact_store.keep(name, specs[alias])
                except HaizenError as error:
                    EndpointLog(name).info(f"a deploy failed: {error}")
                    raise
                held.callback(self._artifact_store.release, [kept[alias].id])
            return await self.change(name, edit_in_turn, ticket, compare)

    async def _swap(self, record: EndpointRecord) -> bool:
        name = record.name
        adopted = self.adoptions.pending.get(name)
        if adopted and adopted.deployment.is_retired:
            raise Conflict(f"{name} was loaded again or unloaded meanwhile; try again")
        try:
            if not await self.store.swap(KIND, name, record):
                return False
        except SnapshotIsGone:
            self.adoptions.pending.pop(name, None)  # The next try makes another.
            raise
        if adopted and self.adoptions.pending.get(name) is adopted and not adopted.deployment.is_retired:
            self.running.take(name, adopted.record.versions[-1].model.id, adopted.deployment)
            self.adoptions.complete(name)
        self.records[name] = record
        self.server.stored.add(name)
        return True

    async def change(
        self, name: str, edit: Edit, ticket: int | None = None, compare: Compare | None = another_kind
    ) -> EndpointRecord:
        """Only a deploy, which has a ticket, may create the endpoint.

        No traffic goes to a version in which `compare` finds a conflict with one that serves. The default is
        the mildest, for the platforms' APIs, which have no way to force a change.
        """
        await self.adopt(name)
        files = followed = self._record_or_new(name).declared
        if followed and not self.store.is_shared:  # Among several fronts, this one may not have the files.
            files = await asyncio.to_thread(refreshed, followed)
        async with self.running.warming() as warm:
            while True:
                before = self.record(name) if ticket is None else self._record_or_new(name)
                after = edit(before)
                adopted = self.adoptions.pending.get(name)
                at_hand = [*warm, *([adopted.record.versions[-1].model.id] if adopted else [])]
                if missing := self.running.missing(after, at_hand, after.traffic == before.traffic):
                    try:
                        warm[missing[0].model.id] = await self.running.start(name, missing[0])
                    except HaizenError as error:
                        EndpointLog(name).info(f"nothing was changed: {error}")
                        raise
                    continue
                if compare:
                    self._check_that_clients_fit(before, after, warm, compare)
                now_declared = files if after.declared == followed else after.declared
                if await self._swap(after := replace(after, changed=time.time(), declared=now_declared)):
                    break
            if ticket is not None:
                self._last_ticket[name] = ticket
            self.running.follow(after, warm)
        if after.traffic != before.traffic:
            self.log_traffic(after)
        return after

    def _check_that_clients_fit(
        self, before: EndpointRecord, after: EndpointRecord, warm: Deployments, compare: Compare
    ) -> None:
        name, serving, canary = after.name, before.traffic.serving, after.traffic.canary
        present = [
            each.description for n in serving if (each := self.deployment(name, n)) and each.description
        ]
        for number in (each for each in after.traffic.serving if each not in serving):
            new = warm.get(after.numbered(number).model.id) or self.deployment(name, number)
            if not (new and new.description):
                continue
            # A canary's requests show whether clients use the forms that it lacks, and then it rolls back.
            is_judged = canary and canary.version == number and canary.errors is not None
            its_own = another_kind if is_judged else compare
            for conflict in filter(None, (its_own(old, new.description) for old in present)):
                error = Conflict(
                    f"version {number} of {name} {conflict}, so requests that work now would fail; "
                    "deploy it under another name, or insist with --force (in the API, `force`)"
                )
                EndpointLog(name).info(f"nothing was changed: {error}")
                raise error

    async def relabel(self, name: str, edit: Edit) -> EndpointRecord:
        """For a change that starts and stops nothing. It makes an empty endpoint if there is none."""
        while not await self._swap(record := replace(edit(self._record_or_new(name)), changed=time.time())):
            pass
        return record

    async def undeploy(self, name: str) -> None:
        """Its requests are answered first."""
        if not self.exists(name):
            raise self._unknown(name)
        if name in self.records or name in self.adoptions.shadowed:
            await self.store.remove(KIND, name)
        self.adoptions.forget(name)
        is_stored, ending = name in self.records, self.drop(name)
        if not is_stored:
            await self._models.undeploy(name)
            return
        await asyncio.gather(*ending)
        self._artifact_store.release()

    def drop(self, name: str) -> "list[asyncio.Task[None]]":
        """One that is no longer stored, and any deploy on its way to it. Returns the draining."""
        self._last_ticket[name] = next(self._tickets)
        if not self.records.pop(name, None):
            return []
        ending = self.running.end(name)
        self.server.stored.discard(name)
        EndpointLog(name).info("undeployed")
        return ending

    def _roll_back(self, name: str, number: int, why: str) -> None:
        def is_on_trial(record: EndpointRecord | None) -> bool:
            return bool(record and record.traffic.canary and record.traffic.canary.version == number)

        def edit(record: EndpointRecord) -> EndpointRecord:
            if not is_on_trial(record):
                return record
            return replace(
                changes.withdrawn(record, number), note=f"version {number} rolled itself back: {why}"
            )

        async def roll_back() -> None:
            try:
                EndpointLog(name).info(f"version {number} is rolling itself back: {why}")
                await self.change(name, edit, compare=None)
            except HaizenError as error:
                note = f"version {number} could not roll itself back: {error}"
                EndpointLog(name).warning(note)
                if name in self.records:
                    self.records[name] = replace(self.records[name], note=note)
                await asyncio.sleep(_RETRY_SECONDS)
            finally:
                self._rolling_back.discard(name)

        if name not in self._rolling_back and is_on_trial(self.records.get(name)):
            self._rolling_back.add(name)
            self.server.in_the_background(roll_back())

    def log_traffic(self, record: EndpointRecord) -> None:
        traffic = record.traffic
        parts = [f"{weight:g}% to version {number}" for number, weight in traffic.weights.items()]
        if traffic.shadow:
            parts.append(f"a copy of {traffic.shadow.percent:g}% to version {traffic.shadow.version}")
        EndpointLog(record.name).info(f"traffic: {', '.join(parts) or 'none'}")
