"""Every endpoint's record. The reconciler follows each change that is made to one here.

A source, such as the command line or a folder of versions, edits a record in memory only, since the source
will say the same at the next start. A change that a user asks for saves the record, with all its snapshots.
"""

import time
from collections.abc import Callable, Container

from msgspec.structs import replace

from haizen.core.errors import NotFound
from haizen.core.strict import hint
from haizen.host.log import EndpointLog, log
from haizen.server.control import changes
from haizen.server.control.reconciler import Deployments, Draining, Reconciler
from haizen.server.models.snapshots import Snapshots
from haizen.server.scheduler.deployment import Deployment
from haizen.server.scheduler.server import Server
from haizen.server.state.base import State
from haizen.server.state.records import EndpointRecord, Traffic

KIND = "endpoint"


class Records:
    def __init__(
        self, server: Server, snapshots: Snapshots, reconciler: Reconciler, store: State | None = None
    ) -> None:
        """With no `store`, every record is held in memory."""
        self.server, self.snapshots, self.reconciler, self.store = server, snapshots, reconciler, store
        self.current: dict[str, EndpointRecord] = {}
        self.saved: dict[str, EndpointRecord] = {}  # The records as they are stored in the state.
        self._unsaved: set[str] = set()
        # Each listener is called with the name of a record that has changed.
        self.listeners: list[Callable[[str], None]] = []
        # These times show when work is out of date. A deploy is dropped if it began before `last_deploy`,
        # which a later deploy or an undeploy sets. A source's edit is dropped if it began before
        # `last_override`, which an undeploy or another front's change sets.
        self.last_deploy: dict[str, int] = {}
        self.last_override: dict[str, int] = {}
        snapshots.holders.append(self._snapshot_ids)

    def _snapshot_ids(self) -> list[str]:
        records = (*self.current.values(), *self.saved.values())
        return [each.model.id for record in records for each in record.versions]

    def exists(self, name: str) -> bool:
        """Also counts an endpoint that has no record yet, because its source has not finished loading."""
        return name in self.current or name in self.server.endpoints

    def names(self) -> list[str]:
        return list(dict.fromkeys([*self.current, *self.server.endpoints]))

    def is_saved(self, name: str) -> bool:
        return name in self.current and name not in self._unsaved

    def get(self, name: str) -> EndpointRecord:
        if name not in self.current:
            raise self.unknown(name)
        return self.current[name]

    def get_or_new(self, name: str) -> EndpointRecord:
        """A new record inherits the versions of any stored one that is not served, so saving loses none."""
        return self.current.get(name) or replace(
            self.saved.get(name, EndpointRecord(name)), traffic=Traffic()
        )

    def unknown(self, name: str) -> NotFound:
        known = sorted(self.names())
        return NotFound(f"there is no endpoint named {name[:100]!r}; {hint(name, known, 'endpoints')}")

    def deployment(self, name: str, number: int) -> Deployment | None:
        versions = self.current[name].versions if name in self.current else ()
        return next((self.reconciler.deployment(name, e) for e in versions if e.number == number), None)

    def put(self, record: EndpointRecord, warm: Deployments) -> Draining:
        """Replaces the record in memory only, and has the reconciler follow it."""
        self._unsaved.add(record.name)
        return self._follow(record, warm)

    def annotate(self, record: EndpointRecord) -> None:
        """Replaces the record just to show a note that could not be saved. The traffic must be unchanged."""
        self.current[record.name] = record

    async def save(self, record: EndpointRecord, warm: Deployments) -> bool:
        """Works like `State.swap`: after False, the caller must edit the newest record and try again."""
        if not self.store:
            self.put(record, warm)
            return True
        if not await self.store.swap(KIND, record.name, record):
            return False
        self._take(record, warm)
        return True

    def _take(self, record: EndpointRecord, warm: Deployments, awaits_its_turn: bool = False) -> None:
        self.saved[record.name] = record
        self._unsaved.discard(record.name)
        self._follow(record, warm, awaits_its_turn)

    def _follow(self, record: EndpointRecord, warm: Deployments, awaits_its_turn: bool = False) -> Draining:
        name = record.name
        self.current[name] = record
        draining = self.reconciler.follow(record, warm, awaits_its_turn)
        if record.traffic.serving and name not in self.server.endpoints and not self.server.is_stopping:
            # The endpoint answers 503 until a version is warm.
            self.server.add(name).is_awaited = awaits_its_turn
        for listener in self.listeners:
            listener(name)
        return draining

    def drop(self, name: str) -> Draining:
        """Stops serving the endpoint, and cancels its pending changes. Its stored record stays."""
        self.last_deploy[name] = self.last_override[name] = time.monotonic_ns()
        self.reconciler.deploys.failed.pop(name, None)
        self.current.pop(name, None)
        self._unsaved.discard(name)
        draining = self.reconciler.end(name)
        for listener in self.listeners:
            listener(name)
        return draining

    async def delete(self, name: str) -> Draining:
        if self.store and name in self.saved:
            await self.store.remove(KIND, name)
            self.saved.pop(name, None)
        EndpointLog(name).info("undeployed")
        return self.drop(name)

    def read(self) -> list[str]:
        """Adds the stored endpoints and returns their names. Each answers 503 until `restore` starts it."""
        assert self.store
        self.saved, names = self.store.all(KIND, EndpointRecord), []
        for name, record in list(self.saved.items()):
            if not self.exists(name):
                self._take(record, {}, awaits_its_turn=True)
                names.append(name)
                continue
            log.warning(f"the stored endpoint {name} is not served, since the command line has its name")
            if name in self.current:
                self.put(changes.merged(self.current[name], record), {})
        return names

    async def restore(self, name: str, essential: Container[str] | None) -> None:
        """Starts a stored endpoint. A version that fails is skipped, so that a later change can mend it.

        If no version starts, the server is not ready, unless `essential` is given and leaves the name out.
        """
        await self.reconciler.take_turn(name)
        record, endpoint = self.current.get(name), self.server.endpoints.get(name)
        if record and endpoint and self.reconciler.is_stuck(record):
            endpoint.is_awaited = essential is None or name in essential

    def on_change_elsewhere(self, name: str) -> None:
        """Follows another front's change. Like a local change, it replaces what a source made here."""
        assert self.store
        if record := self.store.get(KIND, name, EndpointRecord):
            self.last_override[name] = time.monotonic_ns()
            self._take(record, {})
            return
        self.saved.pop(name, None)
        if self.is_saved(name):
            EndpointLog(name).info("undeployed")
            self.drop(name)
        elif own := self.current.get(name):  # The database no longer has the other versions' snapshots.
            gone = [each.number for each in own.versions if not self.snapshots.is_temporary(each.model)]
            self.put(changes.without_versions(own, [n for n in gone if n not in own.traffic.running]), {})
