"""Change the stored endpoints, and keep the live ones in step.

A change warms what it needs, and only then stores and routes, with no `await` between the two. So no change
waits for another, a failed one leaves nothing, and one that was acknowledged is on the disk.
"""

import asyncio
import contextlib
import functools
import itertools
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping

import msgspec
from msgspec.structs import replace

from haizen.core.errors import BadInput, Conflict, HaizenError, NotFound, SetupError
from haizen.core.specs import Declaration, NewVersion, Spec, Version, checked_name
from haizen.core.strict import hint
from haizen.host.quiet import say
from haizen.serving import changes
from haizen.serving.adoption import Adoptions
from haizen.serving.declared import declared, has_followed, refreshed
from haizen.serving.deployment import Deployment
from haizen.serving.models import Models
from haizen.serving.records import EndpointRecord, Kept, Traffic
from haizen.serving.routing import route
from haizen.serving.server import Server
from haizen.serving.shelf import Shelf
from haizen.serving.store import Store
from haizen.sources.changes import fingerprint_of

KIND = "endpoint"
_RETRY_SECONDS = 5.0

# It may run several times, each on the newest record.
Edit = Callable[[EndpointRecord], EndpointRecord]


class Rollouts:
    def __init__(self, server: Server, store: Store, shelf: Shelf, models: Models) -> None:
        self.server, self.store, self._shelf, self._models = server, store, shelf, models
        self.records: dict[str, EndpointRecord] = {}
        self.failures: dict[str, str] = {}  # By a kept model's id: why it did not start after a restart.
        self._adoptions = Adoptions(server, shelf, models)
        self.adopt = self._adoptions.adopt
        self.awaits_every_one = True  # For readiness, even a stored endpoint that would not start.
        self._tickets = itertools.count()
        self._last_ticket: dict[str, int] = {}  # Of each endpoint's last deploy or undeploy to take effect.
        self._running: dict[tuple[str, int], Deployment] = {}
        self._ending: list[str] = []  # Kept models that are still draining.
        self._rolling_back: set[str] = set()
        shelf.holders.append(self._kept_ids)

    def _kept_ids(self) -> list[str]:
        records = (*self.records.values(), *self._adoptions.records())
        return [*self._ending, *(each.model.id for record in records for each in record.versions)]

    def read(self) -> list[str]:
        """Takes on the stored endpoints, which answer 503 until each of the names returned is `restore`d."""
        for name, record in self.store.all(KIND, EndpointRecord).items():
            if name in self.server.endpoints:
                self._adoptions.shadowed[name] = record
                say(f"warning: the stored endpoint {name} is not served, since the command line has its name")
                continue
            self.records[name] = record
            self.server.stored.add(name)
            if record.traffic.serving:
                self.server.add(name)
        return list(self.records)

    async def restore(self, name: str) -> None:
        """A version that will not start is passed over, so that a later change can still mend it."""
        async with self._warming() as warm:
            while (record := self.records.get(name)) and (missing := self._missing(record, warm, True)):
                model = record.numbered(missing[0]).model
                try:
                    warm[model.id] = await self._start(name, model, missing[0])
                except HaizenError as error:
                    self.failures[model.id] = str(error)
                    self._say(name, f"warning: version {missing[0]} is passed over: {error}")
            if record:
                self._follow(record, record, warm)

    def record(self, name: str) -> EndpointRecord:
        if name in self.records:
            return self.records[name]
        if adopted := self._adoptions.pending.get(name):
            return adopted.record
        raise self._unknown(name)

    def _record_or_new(self, name: str) -> EndpointRecord:
        is_known = name in self.records or name in self._adoptions.pending
        return self.record(name) if is_known else EndpointRecord(checked_name(name))

    def _unknown(self, name: str) -> NotFound:
        known = {*self.records, *self.server.endpoints}
        return NotFound(
            f"there is no endpoint named {name[:100]!r}; {hint(name, sorted(known), 'endpoints')}"
        )

    def exists(self, name: str) -> bool:
        return name in self.records or name in self.server.endpoints

    def deployment(self, name: str, number: int) -> Deployment | None:
        adopted = self._adoptions.pending.get(name)
        if adopted and adopted.record.last_number == number:
            return adopted.deployment
        return self._running.get((name, number))

    async def deploy(self, name: str, wish: NewVersion) -> EndpointRecord:
        def edit(model: Kept, record: EndpointRecord) -> EndpointRecord:
            record = changes.with_version(record, model, wish.alias)
            return changes.placed(record, record.last_number, wish, wish.sticky)

        return await self.add_model(name, wish.alone(), edit)

    async def add_model(
        self, name: str, spec: Spec, edit: Callable[[Kept, EndpointRecord], EndpointRecord]
    ) -> EndpointRecord:
        return await self._with_models(name, {"": spec}, lambda kept, record: edit(kept[""], record), {})

    async def declare(
        self, name: str, declaration: Declaration, only_if_changed: bool = False, then: Edit = lambda r: r
    ) -> EndpointRecord:
        """A version whose settings and local files are as they were stays as it is."""
        if declaration.versions and declaration.alone() != Spec():
            raise BadInput(f"{name} has versions, so each model's settings belong under its own version")
        wishes = declaration.versions or {"": Version(**msgspec.structs.asdict(declaration.alone()))}
        specs = {alias: wish.alone() for alias, wish in wishes.items()}
        marks = {
            k: await asyncio.to_thread(fingerprint_of, spec.order(name), True) for k, spec in specs.items()
        }
        now = await asyncio.to_thread(declared, declaration, specs.values())
        if only_if_changed and has_followed(self.records.get(name), now):
            self._say(name, "its declaration is unchanged, so it is served as it was last deployed")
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

        def edit(kept: Mapping[str, Kept], record: EndpointRecord) -> EndpointRecord:
            versions = {alias: (kept[alias], wish) for alias, wish in wishes.items()}
            return then(replace(changes.as_declared(record, versions, declaration.sticky), declared=now))

        return await self._with_models(name, specs, edit, same)

    async def _with_models(
        self,
        name: str,
        specs: Mapping[str, Spec],
        edit: Callable[[Mapping[str, Kept], EndpointRecord], EndpointRecord],
        already_kept: Mapping[str, Kept],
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
            drafts = {alias: Kept(f"draft {alias}", spec, None) for alias, spec in specs.items()}
            edit(drafts, self._record_or_new(name))
            kept = dict(already_kept)
            for alias in [alias for alias in specs if alias not in kept]:
                try:
                    kept[alias] = await self._shelf.keep(name, specs[alias])
                except HaizenError as error:
                    self._say(name, f"a deploy failed: {error}")
                    raise
                held.callback(self._shelf.release, [kept[alias].id])
            return await self.change(name, edit_in_turn, ticket)

    def _put(self, record: EndpointRecord) -> None:
        name = record.name
        adopted = self._adoptions.pending.get(name)
        if adopted and adopted.deployment.is_retired:
            raise Conflict(f"{name} was loaded again or unloaded meanwhile; try again")
        self.store.put(KIND, name, record)
        if adopted:
            self._running[name, adopted.record.last_number] = adopted.deployment
            self._adoptions.complete(name)
        self.records[name] = record
        self.server.stored.add(name)

    async def change(self, name: str, edit: Edit, ticket: int | None = None) -> EndpointRecord:
        """Only a deploy, which has a ticket, may create the endpoint."""
        await self.adopt(name)
        followed = self._record_or_new(name).declared
        files = followed and await asyncio.to_thread(refreshed, followed)
        async with self._warming() as warm:
            while True:
                before = self.record(name) if ticket is None else self._record_or_new(name)
                after = edit(before)
                if not (missing := self._missing(after, warm, after.traffic == before.traffic)):
                    break
                model = after.numbered(missing[0]).model
                try:
                    warm[model.id] = await self._start(name, model, missing[0])
                except HaizenError as error:
                    self._say(name, f"nothing was changed: {error}")
                    raise
            after = replace(
                after, changed=time.time(), declared=files if after.declared == followed else after.declared
            )
            self._put(after)
            if ticket is not None:
                self._last_ticket[name] = ticket
            self._follow(before, after, warm)
        if after.traffic != before.traffic:
            self._say(name, _described(after.traffic))
        return after

    def relabel(self, name: str, edit: Edit) -> EndpointRecord:
        """For a change that starts and stops nothing. It makes an empty endpoint if there is none."""
        self._put(record := replace(edit(self._record_or_new(name)), changed=time.time()))
        return record

    async def undeploy(self, name: str) -> None:
        """Its requests are answered first."""
        if not self.exists(name):
            raise self._unknown(name)
        if name in self.records or name in self._adoptions.shadowed:
            self.store.delete(KIND, name)
        self._adoptions.forget(name)
        self._last_ticket[name] = next(self._tickets)
        if name not in self.records:
            await self._models.undeploy(name)
            return
        ending = self._follow(self.records[name], EndpointRecord(name), {})
        del self.records[name]
        self.server.stored.discard(name)
        self._say(name, "undeployed")
        await asyncio.gather(*ending)
        self._shelf.release()

    @contextlib.asynccontextmanager
    async def _warming(self) -> AsyncIterator[dict[str, Deployment]]:
        """Deployments by their kept model's id. Those that are left in it are ended."""
        warm: dict[str, Deployment] = {}
        try:
            yield warm
        finally:
            await asyncio.gather(*map(self.server.discard, warm.values()))

    def _missing(
        self, record: EndpointRecord, warm: Mapping[str, Deployment], passes_over: bool
    ) -> list[int]:
        idle = {record.numbered(n).model.id for n, weight in record.traffic.weights.items() if not weight}
        at_hand = {*warm, *(self.failures if passes_over else idle & self.failures.keys())}
        return [
            number
            for number in record.traffic.running
            if not self.deployment(record.name, number) and record.numbered(number).model.id not in at_hand
        ]

    async def _start(self, name: str, model: Kept, number: int) -> Deployment:
        order, deployment = model.order(name, self._shelf.folder), self.server.detached(name)
        deployment.pin_version(str(number))
        try:
            await self._models.start_one(order, deployment, model.spec.scaling(self._models.scaling))
        except BaseException as error:
            await self.server.discard(deployment)
            if isinstance(error, SetupError | OSError):
                text = self.server.scratch.renamed(str(error), order.source)
                raise SetupError(text.replace(order.source, model.spec.source or "its folder")) from None
            raise
        self.failures.pop(model.id, None)
        return deployment

    def _follow(
        self, before: EndpointRecord, record: EndpointRecord, warm: dict[str, Deployment]
    ) -> "list[asyncio.Task[None]]":
        """Returns the draining of what it stopped."""
        name, server = record.name, self.server
        for number in record.traffic.running:
            if (name, number) not in self._running and (
                new := warm.pop(record.numbered(number).model.id, None)
            ):
                new.pin_version(str(number))
                self._running[name, number] = new
                server.attach(new)
        for key in [key for key in self._running if key[0] == name and key[1] not in record.traffic.running]:
            del self._running[key]
        running = {number: each for (owner, number), each in self._running.items() if owner == name}
        if (endpoint := server.endpoints.get(name)) is None:
            return []
        if running.keys() & set(record.traffic.serving):
            route(endpoint, record, running, functools.partial(self._roll_back, name))
        elif record.traffic.serving:
            endpoint.is_awaited = self.awaits_every_one
            return []  # None of them started, so it goes on answering 503.
        held = [each.model.id for each in before.versions]
        stopped = [each for each in endpoint.deployments if each not in running.values()]
        self._ending += held * len(stopped)
        return [server.in_the_background(self._holding(held, server.remove(each))) for each in stopped]

    async def _holding(self, ids: list[str], draining: Awaitable[None]) -> None:
        try:
            await draining
        finally:
            for each in ids:
                self._ending.remove(each)
        self._shelf.release()

    def _roll_back(self, name: str, number: int, why: str) -> None:
        def edit(record: EndpointRecord) -> EndpointRecord:
            if not record.traffic.canary or record.traffic.canary.version != number:
                return record
            return replace(
                changes.withdrawn(record, number), note=f"version {number} rolled itself back: {why}"
            )

        async def roll_back() -> None:
            try:
                self._say(name, f"version {number} is rolling itself back: {why}")
                await self.change(name, edit)
            except HaizenError as error:
                note = f"version {number} could not roll itself back: {error}"
                self._say(name, f"warning: {note}")
                if name in self.records:
                    self.records[name] = replace(self.records[name], note=note)
                await asyncio.sleep(_RETRY_SECONDS)
            finally:
                self._rolling_back.discard(name)

        if name not in self._rolling_back:
            self._rolling_back.add(name)
            self.server.in_the_background(roll_back())

    def _say(self, name: str, message: str) -> None:
        self.server.logs.open(name)  # The endpoint itself may not exist.
        say(f"warning: {name}: {message[9:]}" if message.startswith("warning: ") else f"{name}: {message}")


def _described(traffic: Traffic) -> str:
    parts = [f"{weight:g}% to version {number}" for number, weight in traffic.weights.items()]
    if traffic.shadow:
        parts.append(f"a copy of {traffic.shadow.percent:g}% to version {traffic.shadow.version}")
    return f"traffic: {', '.join(parts) or 'none'}"
