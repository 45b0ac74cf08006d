"""Give an endpoint from the command line a record. It runs as it did until a change to it is stored."""

import asyncio
import time
from typing import NamedTuple

from msgspec.structs import replace

from haizen.server.control import changes
from haizen.server.models.artifact_store import ArtifactStore
from haizen.server.models.declared import declared
from haizen.server.models.loader import Models
from haizen.server.scheduler.deployment import Deployment
from haizen.server.scheduler.server import Server
from haizen.server.state.records import EndpointRecord, Snapshot, Traffic


class Adopted(NamedTuple):
    record: EndpointRecord
    deployment: Deployment  # Of its last version.


class Adoptions:
    def __init__(self, server: Server, artifact_store: ArtifactStore, models: Models) -> None:
        self._server, self._artifact_store, self._models = server, artifact_store, models
        self.pending: dict[str, Adopted] = {}
        self.shadowed: dict[str, EndpointRecord] = {}  # Stored, but the command line has taken the name.

    def records(self) -> list[EndpointRecord]:
        return [*self.shadowed.values(), *(each.record for each in self.pending.values())]

    def _needs_one(self, name: str) -> bool:
        return name in self._server.endpoints and name not in (*self._server.stored, *self.pending)

    async def adopt(self, name: str) -> None:
        if name in self.pending and self.pending[name].deployment.is_retired:
            del self.pending[name]  # It has been loaded again, or unloaded.
        if not self._needs_one(name):
            return
        try:
            order, is_unchanged = await self._models.running(name)
        except KeyError:  # It has been handed over meanwhile.
            return
        spec, deployment = (
            order.spec.with_scaling(self._models.scaling),
            self._server.endpoint(name).deployment,
        )
        now = await asyncio.to_thread(declared, order.spec, [order.spec], self._artifact_store.is_shared)
        model = (
            await self._artifact_store.keep(name, spec)
            if is_unchanged
            else Snapshot(f"lost {time.time()}", spec, None)
        )
        if self._needs_one(name):
            record = changes.with_version(self.shadowed.get(name, EndpointRecord(name)), model)
            record = changes.with_traffic(record, Traffic({record.last_number: 100}))
            self.pending[name] = Adopted(replace(record, declared=now), deployment)
        self._artifact_store.release([model.id])

    def complete(self, name: str) -> None:
        record, deployment = self.pending[name]
        deployment.version = str(record.last_number)
        self._models.hand_over(name)
        self.forget(name)

    def forget(self, name: str) -> None:
        self.pending.pop(name, None)
        self.shadowed.pop(name, None)
