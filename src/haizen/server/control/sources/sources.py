"""The sources of one server: load one, load it again, or unload it."""

import asyncio
import shutil
from collections.abc import Awaitable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from haizen.artifacts.changes import fingerprint_of
from haizen.artifacts.kinds import ARCHIVE, is_fetched, kind_for
from haizen.core.errors import SetupError
from haizen.core.model_spec import CompileOrder
from haizen.core.redaction import shown_source
from haizen.host.log import log
from haizen.host.progress import Progress, report
from haizen.server.control import changes
from haizen.server.control.deploys import Deploy
from haizen.server.control.draft import Draft, Overtaken, drafting
from haizen.server.control.records import KIND
from haizen.server.control.restarts import declared, has_followed, with_files_as_they_are
from haizen.server.control.rollouts import Rollouts
from haizen.server.control.sources.contents import Contents, Inspect, Policy
from haizen.server.control.sources.early_answers import answering_early
from haizen.server.control.sources.folder import FOLDER_LABEL, Folder
from haizen.server.state.records import Declared, EndpointRecord, Traffic, snapshots_of


@dataclass
class _WatchedSource:
    """What a loaded source owns besides its endpoint."""

    watcher: asyncio.Task[None] | None = None
    unpacked: Path | None = None
    # An archive's endpoints, by the archive's name for each model.
    models: Mapping[str, str] = field(default_factory=dict)


class Sources:
    """Loads one source at a time, since compiling times each build. A failed load changes nothing."""

    def __init__(self, rollouts: Rollouts, inspect: Inspect) -> None:
        self._first_loads, self._records, self._inspect = rollouts.first_loads, rollouts.records, inspect
        self.server, self._deploys = self._records.server, self._records.reconciler.deploys
        self.orders: dict[str, CompileOrder] = {}  # This includes the sources that are unloaded.
        self._policies: dict[str, Policy] = {}
        self._watched: dict[str, _WatchedSource] = {}
        self._waiting: dict[str, Deploy] = {}
        self._resumed: set[str] = set()
        self._records.listeners.append(self._on_change)

    def declare(self, order: CompileOrder, policy: Policy | None = None, may_resume: bool = True) -> None:
        """Registers a source, whose endpoint answers 503 until it is loaded.

        Call it before the stored endpoints are read. If an earlier server had this same source and its
        endpoint was then changed, the stored endpoint is served in the source's place.
        """
        name = order.name
        if name in self.orders:
            raise SetupError(f"two models are named {name!r}; name them yourself, as in NAME=SOURCE")
        self.orders[name], self._policies[name] = order, policy or Policy()
        if may_resume and self._was_changed_since(name, _declared(order, self._policies[name])):
            log.info(f"{name} is served as it was last deployed; `haizen undeploy {name}` forgets that")
            self._resumed.add(name)
            return
        self.server.add(name)
        self._first_loads[name], self._waiting[name] = asyncio.Event(), Deploy(name, order.source)
        self._deploys.under_way.append(self._waiting[name])

    def _was_changed_since(self, name: str, words: Declared) -> bool:
        store = self._records.store
        if not (store and store.is_claimed and (record := store.get(KIND, name, EndpointRecord))):
            return False
        return has_followed(record, with_files_as_they_are(words, store.is_shared))

    def load(
        self, order: CompileOrder, policy: Policy | None = None, is_archive: bool = False
    ) -> Awaitable[None]:
        """Loads a source. Any old version answers until it is ready, and `is_archive` overrules detection."""
        return self.server.to_its_end(self._load(order, policy, is_archive))

    def unload(self, name: str) -> Awaitable[None]:
        """Drains and stops the endpoint. A stored record of that name stays stored."""

        async def unload() -> None:
            await asyncio.gather(*self._records.drop(name))

        return self.server.to_its_end(unload())

    async def _load(self, order: CompileOrder, policy: Policy | None, is_archive: bool) -> None:
        name, records, server = order.name, self._records, self.server
        if name not in self.orders and records.is_saved(name):
            raise SetupError(f"{name} is a deployed endpoint, which only `haizen deploy` changes")
        resumes = name in self._resumed
        self._resumed.discard(name)
        if resumes and FOLDER_LABEL not in records.get_or_new(name).labels:
            return
        if waiting := self._waiting.pop(name, None):
            self._deploys.under_way.remove(waiting)
        policy = policy or self._policies.get(name, Policy())
        try:
            if name in self._first_loads and records.last_override.get(name):
                # The endpoint was undeployed, or changed through another front, before this load began.
                return
            async with drafting(records, name, order.source) as draft, server.compile_lock:
                report(Progress("reading"))
                self._replace(name, await self._loaded(draft, order, policy, is_archive, resumes))
                self.orders[name], self._policies[name] = order, policy
        except Overtaken:
            if name not in self._first_loads:
                raise
        finally:
            if loaded := self._first_loads.pop(name, None):
                loaded.set()

    async def _loaded(
        self, draft: Draft, order: CompileOrder, policy: Policy, is_archive: bool, resumes: bool
    ) -> _WatchedSource:
        """Inspects and loads the source. A failure removes the endpoints that were added for it."""
        records, added, contents = self._records, list[str](), None
        try:
            self._reserve(order.name, added)
            contents = await self._inspect(order, is_archive)
            return await self._apply(draft, order, contents, policy, resumes, added)
        except BaseException as error:
            if contents:
                _delete(contents.unpacked)
                _delete(contents.first_start_folder)
            for name in [each for each in added if not records.is_saved(each)]:
                records.drop(name) if name in records.current else records.reconciler.end(name)
            if isinstance(error, SetupError | OSError):
                raise SetupError(
                    self.server.scratch.renamed(str(error), shown_source(order.source))
                ) from None
            raise

    def _reserve(self, name: str, added: list[str]) -> None:
        if name not in self.server.endpoints:
            # A ready server stays ready while it loads one more model.
            self.server.add(name).is_awaited = False
            added.append(name)

    async def _apply(
        self,
        draft: Draft,
        order: CompileOrder,
        contents: Contents,
        policy: Policy,
        resumes: bool,
        added: list[str],
    ) -> _WatchedSource:
        name, words = order.name, _declared(order, policy)
        followed = _WatchedSource(unpacked=contents.unpacked)
        if not contents.versions and (policy.only or policy.labels):
            raise SetupError(
                f"{name}: labels and specific versions need a folder of numbered versions, "
                f"and {order.source} is not one"
            )
        if contents.versions:
            folder = Folder(self._records, name, contents, policy, words)
            if not resumes:
                await folder.apply(draft, contents.versions)
            # A bucket may have changed while the server was down, so its versions are applied again.
            applied = {} if resumes and is_fetched(order.source) else contents.versions
            followed.watcher = self.server.in_the_background(folder.watch(applied))
        elif contents.models:
            followed.models = await self._apply_models(draft, contents, words, resumes, added)
        elif not resumes:
            await self._apply_one(draft, order, contents, words)
        return followed

    async def _apply_one(
        self, draft: Draft, order: CompileOrder, contents: Contents, words: Declared
    ) -> None:
        records = self._records
        spec, before = order.spec.with_scaling(records.reconciler.scaling), records.get_or_new(order.name)
        if len(serving := before.traffic.serving) == 1 and not is_fetched(order.source):
            live, mark = (
                before.numbered(serving[0]).model,
                await asyncio.to_thread(fingerprint_of, order, True),
            )
            if (live.spec, live.fingerprint) == (spec, mark) and records.deployment(order.name, serving[0]):
                _delete(contents.first_start_folder)
                return  # Nothing has changed, so the running version stays and clients can go on naming it.
        is_an_archive = kind_for(order) is ARCHIVE

        def edit(record: EndpointRecord) -> EndpointRecord:
            # Of the versions that this source loaded before, only the last is kept for a rollback.
            stopped = [each for each in record.versions if each.number not in record.traffic.running]
            stale = [each.number for each in stopped if each.model.id not in saved]
            record = changes.without_versions(record, stale)
            has_its_own_name = not record.last_number or (is_an_archive and not saved)
            record = changes.with_version(record, model, has_its_own_name=has_its_own_name)
            record = changes.with_traffic(record, Traffic({record.last_number: 100}, record.traffic.sticky))
            labels = {key: value for key, value in record.labels.items() if key != FOLDER_LABEL}
            return replace(record, declared=words, labels=labels)

        with answering_early(records, contents.order) as env:
            model = draft.claim(
                await records.snapshots.take(contents.order, spec, contents.first_start, env=env)
            )
            saved = snapshots_of(records.saved.get(order.name))
            await draft.put(edit)

    async def _apply_models(
        self, draft: Draft, contents: Contents, words: Declared, resumes: bool, added: list[str]
    ) -> dict[str, str]:
        """Each model of an archive is an endpoint, with all its versions."""
        name, (default, *others) = draft.name, contents.models
        names = {default: name} | {own: f"{name}.{own}" for own in others}
        for own in others:
            if name in self._watched or not self._was_changed_since(names[own], words):
                self._reserve(names[own], added)
                async with drafting(self._records, names[own]) as its_own:
                    folder = Folder(self._records, names[own], contents, Policy(latest=None), words)
                    await folder.apply(its_own, contents.models[own])
        if not resumes:  # The default comes last, so that the server is not ready before the others are.
            folder = Folder(self._records, name, contents, Policy(latest=None), words)
            await folder.apply(draft, contents.models[default])
        return names

    def _on_change(self, name: str) -> None:
        if name not in self._records.current:
            self._replace(name, None)

    def _replace(self, name: str, new: _WatchedSource | None) -> None:
        """Ends whatever the previous load of this name started and the new load does not take over."""
        server, old = self.server, self._watched.pop(name, _WatchedSource())
        if old.watcher:
            old.watcher.cancel()
        _delete(old.unpacked)
        server.archive_models.pop(name, None)
        server.aliases = {alias: to for alias, to in server.aliases.items() if to not in old.models.values()}
        for other in set(old.models.values()) - {name, *(new.models.values() if new else ())}:
            self._records.drop(other)
        if new:
            self._watched[name], server.archive_models[name] = new, new.models
            server.aliases = {**new.models, **server.aliases}


def _declared(order: CompileOrder, policy: Policy) -> Declared:
    return declared(order.spec if policy == Policy() else (order.spec, policy), [order.spec])


def _delete(folder: Path | None) -> None:
    if folder:
        asyncio.get_running_loop().run_in_executor(None, shutil.rmtree, folder, True)
