"""Make the deployments that this front runs, and the traffic between them, match the endpoints' records.

Nothing else attaches, routes or stops an endpoint's versions. A record counts at once, but its traffic moves
only when the versions that get some are warm, or have failed to start. Until then the old ones answer.
"""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass, field

from haizen.core.errors import HaizenError
from haizen.core.settings import Scaling
from haizen.host.child import explain
from haizen.host.log import EndpointLog
from haizen.server.control.deploys import Deploys
from haizen.server.control.routing import route
from haizen.server.models.snapshots import Snapshots
from haizen.server.scheduler.deployment import Deployment
from haizen.server.scheduler.server import Server
from haizen.server.state.base import StateUnavailable
from haizen.server.state.records import EndpointRecord, VersionRecord

_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 2, 300

# Deployments are keyed by their snapshot's id, because a recreated endpoint reuses version numbers.
Deployments = dict[str, Deployment]
Draining = list[asyncio.Task[None]]


@dataclass
class _State:
    """One endpoint's state. A version goes from `starting` to `warm` to `running`, or else to `retries`."""

    record: EndpointRecord
    routed: EndpointRecord | None = None  # The last record that the traffic followed, or was stuck on.
    starting: dict[str, asyncio.Task[None]] = field(default_factory=dict)
    warm: Deployments = field(default_factory=dict)
    running: Deployments = field(default_factory=dict)
    retries: dict[str, asyncio.TimerHandle] = field(default_factory=dict)
    retry_delay: float = _FIRST_RETRY_SECONDS
    awaits_its_turn: bool = False


class Reconciler:
    def __init__(self, server: Server, snapshots: Snapshots, scaling: Scaling | None = None) -> None:
        """`scaling` is for a version that has none of its own."""
        self._server, self._snapshots, self.scaling = server, snapshots, scaling
        self.deploys = Deploys()
        self.failures: dict[str, str] = {}  # Why each version failed to start, by its snapshot's id.
        # These callbacks take an endpoint's name, a canary's number, and why it must be rolled back.
        self.on_failed_canary: list[Callable[[str, int, str], None]] = []
        self._states: dict[str, _State] = {}
        # Each deployment's snapshot id, from its start until its last request.
        self._in_use: dict[Deployment, str] = {}
        snapshots.holders.append(self._in_use.values)

    def deployment(self, name: str, version: VersionRecord) -> Deployment | None:
        state = self._states.get(name)
        return state.running.get(version.model.id) if state else None

    def missing(
        self, record: EndpointRecord, warm: Collection[str], passes_over: bool
    ) -> list[VersionRecord]:
        """Returns the versions that must start before the traffic can follow the record.

        A version that has failed is left out if its weight is 0, or always with `passes_over`.
        """
        idle = {record.numbered(n).model.id for n, weight in record.traffic.weights.items() if not weight}
        failed = self.failures.keys() if passes_over else idle & self.failures.keys()
        return [each for id_, each in self._absent(record).items() if id_ not in {*warm, *failed}]

    def is_stuck(self, record: EndpointRecord) -> bool:
        """Returns whether none of the versions that should have traffic is running."""
        serving = [record.numbered(number) for number in record.traffic.serving]
        return bool(serving) and not any(self.deployment(record.name, each) for each in serving)

    async def warm(self, name: str, version: VersionRecord) -> Deployment:
        """Starts a version that no client sees yet. The caller must pass it to `follow` or `discard`."""
        deployment, model = self._server.detached(name), version.model
        deployment.is_unbatched, self._in_use[deployment] = version.is_unbatched, model.id
        _name_it(deployment, version)
        try:
            await self._snapshots.start(self._server, model, deployment, model.spec.scaling(self.scaling))
        except BaseException:
            await self.discard(deployment)
            raise
        self.failures.pop(model.id, None)
        return deployment

    async def discard(self, deployment: Deployment) -> None:
        await self._ending(deployment, self._server.discard(deployment))

    def follow(self, record: EndpointRecord, warm: Deployments, awaits_its_turn: bool = False) -> Draining:
        """Begins to follow a record, and returns the tasks that drain old versions. It never waits.

        It takes the deployments that it needs out of `warm`, and starts the rest in the background. With
        `awaits_its_turn`, nothing starts until `take_turn`.
        """
        state = self._states.setdefault(record.name, _State(record))
        state.record, state.retry_delay = record, _FIRST_RETRY_SECONDS
        state.awaits_its_turn |= awaits_its_turn
        while state.retries:
            state.retries.popitem()[1].cancel()
        for id_ in (self._absent(record).keys() & warm) - state.warm.keys():
            state.warm[id_] = warm.pop(id_)
            self._in_use[state.warm[id_]] = id_
        return self._step(state)

    async def take_turn(self, name: str) -> None:
        """Tries each of an endpoint's versions, one at a time, since each may time its builds."""
        while (state := self._states.get(name)) and (missing := self.missing(state.record, state.warm, True)):
            await asyncio.wait([self._begin(state, missing[0])])
        if state:
            state.awaits_its_turn = False
            self._step(state)

    def end(self, name: str) -> Draining:
        draining = self.follow(EndpointRecord(name), {})
        del self._states[name]
        return draining

    def _absent(self, record: EndpointRecord) -> dict[str, VersionRecord]:
        due = map(record.numbered, record.traffic.running)
        return {each.model.id: each for each in due if not self.deployment(record.name, each)}

    def _step(self, state: _State) -> Draining:
        if self._server.is_stopping:
            return []
        record, absent = state.record, self._absent(state.record)
        for id_ in state.starting.keys() - (absent.keys() - state.warm):
            state.starting.pop(id_).cancel()
        for id_ in state.warm.keys() - absent:
            self._server.in_the_background(self.discard(state.warm.pop(id_)))
        for id_ in () if state.awaits_its_turn else absent.keys() - {*state.warm, *state.retries}:
            self._begin(state, absent[id_])
        # A shadow that is still starting must not hold up a change of weights.
        is_held_up = any(
            each.number in record.traffic.serving for each in self.missing(record, state.warm, True)
        )
        return [] if is_held_up or (state.routed is record and not state.warm) else self._move_traffic(state)

    def _begin(self, state: _State, version: VersionRecord) -> asyncio.Task[None]:
        if version.model.id not in state.starting:
            state.starting[version.model.id] = self._server.in_the_background(self._start(state, version))
        return state.starting[version.model.id]

    async def _start(self, state: _State, version: VersionRecord) -> None:
        name, id_ = state.record.name, version.model.id

        def retry() -> None:
            del state.retries[id_]
            self._step(state)

        try:
            with self.deploys.tracking(name, version.model.spec.source):
                state.warm[id_] = await self.warm(name, version)
        except Exception as error:
            cause = str(error) if isinstance(error, HaizenError) else explain(error)
            if self.failures.get(id_) != cause:
                EndpointLog(name).warning(f"version {version.number} is passed over: {cause}")
            self.failures[id_] = cause
            state.retries[id_] = asyncio.get_running_loop().call_later(state.retry_delay, retry)
            if not isinstance(error, StateUnavailable):
                state.retry_delay = min(2 * state.retry_delay, _LAST_RETRY_SECONDS)
        finally:
            if state.starting.get(id_) is asyncio.current_task():
                del state.starting[id_]
        self._step(state)

    def _move_traffic(self, state: _State) -> Draining:
        record, server, before = state.record, self._server, state.routed
        is_news = not before or before.traffic != record.traffic or bool(state.warm)
        for deployment in state.warm.values():
            server.attach(deployment)
        state.running, state.warm, state.routed = state.running | state.warm, {}, record
        if self.is_stuck(record):
            if is_news and before:
                EndpointLog(record.name).warning("this front goes on with what it had")
            return []
        due = [
            each for each in map(record.numbered, record.traffic.running) if each.model.id in state.running
        ]
        state.running = {each.model.id: state.running[each.model.id] for each in due}
        for version in due:
            _name_it(state.running[version.model.id], version)
        if (endpoint := server.endpoints.get(record.name)) is None:
            return []
        if record.traffic.serving:
            running = {each.number: state.running[each.model.id] for each in due}
            route(endpoint, record, running, functools.partial(self._on_failed_canary, record.name))
        # A source's first model obviously has all the traffic, so that is not logged.
        if (
            is_news
            and record.versions
            and (before or not self._snapshots.is_temporary(record.versions[-1].model))
        ):
            _log_traffic(record)
        stopped = [each for each in endpoint.deployments if each not in state.running.values()]
        return [server.in_the_background(self._ending(each, server.remove(each))) for each in stopped]

    def _on_failed_canary(self, name: str, number: int, why: str) -> None:
        for listener in self.on_failed_canary:
            listener(name, number, why)

    async def _ending(self, deployment: Deployment, stopping: Awaitable[None]) -> None:
        try:
            await stopping
        finally:
            self._in_use.pop(deployment, None)
        self._snapshots.release()


def _name_it(deployment: Deployment, version: VersionRecord) -> None:
    if not version.has_its_own_name:
        deployment.pin_version(str(version.number))


def _log_traffic(record: EndpointRecord) -> None:
    traffic = record.traffic
    parts = [f"{weight:g}% to version {number}" for number, weight in traffic.weights.items()]
    if traffic.shadow:
        parts.append(f"a copy of {traffic.shadow.percent:g}% to version {traffic.shadow.version}")
    EndpointLog(record.name).info(f"traffic: {', '.join(parts) or 'none'}")
