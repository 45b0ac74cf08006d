"""The deployments that this front runs for the stored endpoints."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Collection

from haizen.core.errors import SetupError
from haizen.server.control.routing import route
from haizen.server.models.artifact_store import ArtifactStore
from haizen.server.models.loader import Models
from haizen.server.scheduler.deployment import Deployment
from haizen.server.scheduler.server import Server
from haizen.server.state.records import EndpointRecord, VersionRecord

# By their kept model's id. A number would not do: an endpoint that is made anew counts from 1 again.
Deployments = dict[str, Deployment]


class Running:
    def __init__(
        self,
        server: Server,
        artifact_store: ArtifactStore,
        models: Models,
        roll_back: Callable[[str, int, str], None],
    ) -> None:
        self._server, self._artifact_store, self._models, self._roll_back = (
            server,
            artifact_store,
            models,
            roll_back,
        )
        self.failures: dict[str, str] = {}  # By a kept model's id: why it is passed over.
        self.followed: dict[str, EndpointRecord] = {}
        self._deployments: dict[str, Deployments] = {}  # By endpoint.
        self._ending: list[str] = []  # Kept models that are still draining.
        artifact_store.holders.append(
            lambda: [*self._ending, *(i for ids in self._deployments.values() for i in ids)]
        )

    def take(self, name: str, id_: str, deployment: Deployment) -> None:
        """One that already serves."""
        self._deployments.setdefault(name, {})[id_] = deployment

    def deployment(self, name: str, version: VersionRecord) -> Deployment | None:
        return self._deployments.get(name, {}).get(version.model.id)

    def missing(
        self, record: EndpointRecord, warm: Collection[str], passes_over: bool
    ) -> list[VersionRecord]:
        idle = {record.numbered(n).model.id for n, weight in record.traffic.weights.items() if not weight}
        failed = self.failures.keys() if passes_over else idle & self.failures.keys()
        return [each for each in self.absent(record) if each.model.id not in {*warm, *failed}]

    def absent(self, record: EndpointRecord) -> list[VersionRecord]:
        due = map(record.numbered, record.traffic.running)
        return [each for each in due if not self.deployment(record.name, each)]

    @contextlib.asynccontextmanager
    async def warming(self) -> AsyncIterator[Deployments]:
        """Those that are left in it are ended."""
        warm: Deployments = {}
        try:
            yield warm
        finally:
            await asyncio.gather(*map(self._server.discard, warm.values()))

    async def start(self, name: str, version: VersionRecord) -> Deployment:
        server, model = self._server, version.model
        order = model.order(name, self._artifact_store.folder)
        await self._artifact_store.fetch(model)
        deployment = server.detached(name)
        deployment.pin_version(str(version.number))
        try:
            await self._models.start_one(order, deployment, model.spec.scaling(self._models.scaling))
        except BaseException as error:
            await server.discard(deployment)
            if isinstance(error, SetupError | OSError):
                text = server.scratch.renamed(str(error), order.source)
                raise SetupError(text.replace(order.source, model.spec.source or "its folder")) from None
            raise
        self.failures.pop(model.id, None)
        return deployment

    def is_stuck(self, record: EndpointRecord) -> bool:
        """None of the versions that should have traffic has started, so what answered before still does."""
        serving = [record.numbered(number) for number in record.traffic.serving]
        return bool(serving) and not any(self.deployment(record.name, each) for each in serving)

    def follow(self, record: EndpointRecord, warm: Deployments) -> "list[asyncio.Task[None]]":
        """Takes what it needs out of `warm`. Returns the draining of what it stopped."""
        name, server = record.name, self._server
        self.followed[name] = record
        for version in self.absent(record):
            if new := warm.pop(version.model.id, None):
                new.pin_version(str(version.number))
                self.take(name, version.model.id, new)
                server.attach(new)
        if self.is_stuck(record):
            return []
        before = self._deployments.pop(name, {})
        ids = {number: record.numbered(number).model.id for number in record.traffic.running}
        running = {number: before[id_] for number, id_ in ids.items() if id_ in before}
        for number, deployment in running.items():
            self.take(name, ids[number], deployment)
        if (endpoint := server.endpoints.get(name)) is None:
            return []
        if record.traffic.serving:
            route(endpoint, record, running, functools.partial(self._roll_back, name))
        stopped = [each for each in endpoint.deployments if each not in running.values()]
        self._ending += [*before] * len(stopped)
        return [server.in_the_background(self._holding([*before], server.remove(each))) for each in stopped]

    def end(self, name: str) -> "list[asyncio.Task[None]]":
        ending = self.follow(EndpointRecord(name), {})
        del self.followed[name]
        return ending

    async def _holding(self, ids: list[str], draining: Awaitable[None]) -> None:
        try:
            await draining
        finally:
            for each in ids:
                self._ending.remove(each)
        self._artifact_store.release()
