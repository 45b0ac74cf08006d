"""The changes that people ask for: deploy, declare, move traffic, undeploy, and a canary's own rollback."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Mapping

import msgspec
from msgspec.structs import replace

from haizen.core.errors import BadInput, HaizenError
from haizen.core.model_spec import ModelSpec
from haizen.core.specs import Declaration, NewVersion, Version, checked_name
from haizen.host.log import EndpointLog
from haizen.server.control import changes
from haizen.server.control.compatibility import Compare, another_kind
from haizen.server.control.draft import Edit, Overtaken, drafting
from haizen.server.control.records import Records
from haizen.server.control.restarts import declared, has_followed, with_files_as_they_are
from haizen.server.models.artifact_store import ArtifactStore
from haizen.server.state.records import EndpointRecord, Snapshot

_RETRY_SECONDS = 5.0


class Rollouts:
    """The changes that add no model. Each works on any endpoint, wherever its versions came from."""

    def __init__(self, records: Records) -> None:
        self.records = records
        # Each endpoint's event is set once its source has first loaded or failed.
        self.first_loads: dict[str, asyncio.Event] = {}
        self._rolling_back: set[str] = set()
        records.reconciler.on_failed_canary.append(self._roll_back)

    async def wait_for_its_source(self, name: str) -> None:
        """Waits for the endpoint's first load, so that an early change builds on the command line's model."""
        if loaded := self.first_loads.get(name):
            await loaded.wait()

    async def change(self, name: str, edit: Edit, compare: Compare | None = another_kind) -> EndpointRecord:
        """Saves an edit.

        The default `compare` is the mildest, since platforms' APIs cannot force a change.
        """
        await self.wait_for_its_source(name)
        async with drafting(self.records, name) as draft:
            return await draft.save(edit, compare)

    async def relabel(self, name: str, edit: Edit) -> EndpointRecord:
        """Saves an edit that moves no traffic. It creates an empty endpoint if there is none."""
        await self.wait_for_its_source(name if self.records.exists(name) else checked_name(name))
        async with drafting(self.records, name) as draft:
            return await draft.save(edit, None, may_create=True, starts_nothing=True)

    async def undeploy(self, name: str) -> None:
        """Drains and removes an endpoint.

        It also forgets a failed deploy, and drops one that is under way.
        """
        records = self.records
        if not records.exists(name) and name not in {*records.saved, *records.reconciler.deploys.names()}:
            raise records.unknown(name)
        await asyncio.gather(*await records.delete(name))
        records.snapshots.release()

    def _roll_back(self, name: str, number: int, why: str) -> None:
        def is_the_canary(record: EndpointRecord | None) -> bool:
            return bool(record and record.traffic.canary and record.traffic.canary.version == number)

        def edit(record: EndpointRecord) -> EndpointRecord:
            if not is_the_canary(record):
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
                if record := self.records.current.get(name):
                    self.records.annotate(replace(record, note=note))
                await asyncio.sleep(_RETRY_SECONDS)
            finally:
                self._rolling_back.discard(name)

        if name not in self._rolling_back and is_the_canary(self.records.current.get(name)):
            self._rolling_back.add(name)
            self.records.server.in_the_background(roll_back())


class StoredRollouts(Rollouts):
    """Adds the changes that bring a new model, whose snapshot is stored in the state."""

    def __init__(self, records: Records, artifact_store: ArtifactStore) -> None:
        super().__init__(records)
        self._artifact_store = artifact_store

    async def deploy(
        self, name: str, requested: NewVersion, compare: Compare | None = another_kind
    ) -> EndpointRecord:
        def edit(model: Snapshot, record: EndpointRecord) -> EndpointRecord:
            record = changes.with_version(record, model, requested.alias)
            return changes.placed(record, record.last_number, requested, requested.sticky)

        return await self.add_model(name, requested.alone(), edit, compare)

    async def add_model(
        self,
        name: str,
        spec: ModelSpec,
        edit: Callable[[Snapshot, EndpointRecord], EndpointRecord],
        compare: Compare | None = another_kind,
    ) -> EndpointRecord:
        began = time.monotonic_ns()
        await self._wait_as_a_deploy(name, spec.source)
        return await self._with_models(
            name, {"": spec}, lambda kept, record: edit(kept[""], record), {}, compare, began
        )

    async def _wait_as_a_deploy(self, name: str, source: str) -> None:
        if not self.records.exists(name):
            checked_name(name)
        with self.records.reconciler.deploys.tracking(name, source):
            await self.wait_for_its_source(name)

    async def declare(
        self,
        name: str,
        declaration: Declaration,
        only_if_changed: bool = False,
        then: Edit = lambda r: r,
        compare: Compare | None = another_kind,
    ) -> EndpointRecord:
        """Makes an endpoint match a declaration. A version with unchanged settings and local files stays."""
        began = time.monotonic_ns()
        if declaration.versions and declaration.alone() != ModelSpec():
            raise BadInput(f"{name} has versions, so each model's settings belong under its own version")
        wanted = declaration.versions or {"": Version(**msgspec.structs.asdict(declaration.alone()))}
        specs = {alias: requested.alone() for alias, requested in wanted.items()}
        marks = {alias: await self._artifact_store.fingerprint(name, spec) for alias, spec in specs.items()}
        is_shared = bool(self.records.store and self.records.store.is_shared)
        now = await asyncio.to_thread(
            with_files_as_they_are, declared(declaration, specs.values()), is_shared
        )
        if only_if_changed and has_followed(self.records.current.get(name), now):
            EndpointLog(name).info("its declaration is unchanged, so it is served as it was last deployed")
            return self.records.get(name)
        await self._wait_as_a_deploy(name, next(iter(specs.values())).source)
        same = {
            each.alias: each.model
            for each in self.records.get_or_new(name).versions
            if (each.model.spec, each.model.fingerprint) == (specs.get(each.alias), marks.get(each.alias))
            and each.model.copy
            and not each.model.spec.refresh
        }

        def edit(kept: Mapping[str, Snapshot], record: EndpointRecord) -> EndpointRecord:
            if only_if_changed and has_followed(record, now):
                return record  # Another front has started with the same declaration.
            versions = {alias: (kept[alias], requested) for alias, requested in wanted.items()}
            return then(replace(changes.as_declared(record, versions, declaration.sticky), declared=now))

        return await self._with_models(name, specs, edit, same, compare, began)

    async def _with_models(
        self,
        name: str,
        specs: Mapping[str, ModelSpec],
        edit: Callable[[Mapping[str, Snapshot], EndpointRecord], EndpointRecord],
        reused: Mapping[str, Snapshot],
        compare: Compare | None,
        began: int,
    ) -> EndpointRecord:
        records, kept = self.records, dict(reused)

        def edit_in_turn(record: EndpointRecord) -> EndpointRecord:
            if records.last_deploy.get(name, 0) > began:
                raise Overtaken(name)
            return edit(kept, record)

        for spec in specs.values():
            spec.order(name), spec.scaling()
        # This dry run reports a mistake in the weights before a compile that may take minutes.
        edit(
            {alias: Snapshot(f"draft {alias}", s, None) for alias, s in specs.items()},
            records.get_or_new(name),
        )
        new = [alias for alias in specs if alias not in kept]
        async with drafting(records, name, specs[(new or [*specs])[0]].source, began) as draft:
            try:
                with contextlib.ExitStack() as held:
                    for model in reused.values():  # An undeploy may remove its version meanwhile.
                        held.enter_context(self._artifact_store.holding(model))
                    for alias in new:
                        kept[alias] = draft.claim(await self._artifact_store.keep(name, specs[alias]))
                    record = await draft.save(edit_in_turn, compare, may_create=True)
            except HaizenError as error:
                EndpointLog(name).info(f"nothing was changed: {error}")
                raise
            records.last_deploy[name] = began
        return record
