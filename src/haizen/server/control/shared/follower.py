"""Make this front's endpoints follow the changes that other fronts store.

A record counts at once, but the traffic moves only when the versions that get some are warm here, or have
failed to start.
"""

import asyncio
import time
from dataclasses import dataclass, field

from haizen.core.errors import Conflict, HaizenError
from haizen.host.log import EndpointLog
from haizen.server.control.rollouts import KIND, Rollouts
from haizen.server.control.running import Deployments
from haizen.server.models.loader import Models
from haizen.server.state.base import StateUnavailable
from haizen.server.state.records import EndpointRecord, VersionRecord

_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 2, 300


@dataclass
class _Progress:
    """One endpoint's, by kept models' ids."""

    starting: dict[str, "asyncio.Task[None]"] = field(default_factory=dict)
    warm: Deployments = field(default_factory=dict)
    retry_at: dict[str, float] = field(default_factory=dict)
    patience: float = _FIRST_RETRY_SECONDS


class Follower:
    def __init__(self, rollouts: Rollouts, models: Models) -> None:
        self._rollouts, self._models = rollouts, models
        self._server, self._running, self._adoptions = rollouts.server, rollouts.running, rollouts.adoptions
        self.restoring: set[str] = set()  # `Rollouts.restore` has these, and follows their changes itself.
        self._progress: dict[str, _Progress] = {}
        self._outdated: dict[str, bool] = {}  # The command line's, and whether it has been told.
        self._asking: set[str] = set()

    def on_change(self, name: str) -> None:
        rollouts, record = self._rollouts, self._rollouts.store.get(KIND, name, EndpointRecord)
        if record is None:
            self._adoptions.forget(name)
            rollouts.drop(name)
        elif name in rollouts.records or name not in self._server.endpoints:
            self._adoptions.forget(name)
            rollouts.take_on(record, is_awaited=False)
        else:
            adopted = self._adoptions.pending.get(name)
            self._adoptions.shadowed[name], self._outdated[name] = record, False
            if adopted:  # Its record was built on one that is no longer the newest.
                self._replace_the_command_lines(name)
        if progress := self._progress.get(name):
            progress.retry_at, progress.patience = {}, _FIRST_RETRY_SECONDS
        self._step(name)

    def go_on(self) -> None:
        for name in {*self._rollouts.records, *self._progress, *self._outdated}:
            self._step(name)

    def _step(self, name: str) -> None:
        """Safe to call at any time."""
        if name not in self._adoptions.shadowed:
            self._outdated.pop(name, None)
        elif name in self._outdated and name not in self._asking:
            self._asking.add(name)
            self._server.in_the_background(self._ask_for(name))
        if name in self.restoring or self._server.is_stopping:
            return
        record, progress = self._rollouts.records.get(name), self._progress.setdefault(name, _Progress())
        absent = {each.model.id: each for each in self._running.absent(record)} if record else {}
        for id_ in progress.starting.keys() - absent:
            progress.starting.pop(id_).cancel()
        for id_ in progress.warm.keys() - absent:
            self._server.in_the_background(self._server.discard(progress.warm.pop(id_)))
        for id_ in absent.keys() - {*progress.starting, *progress.warm}:
            if time.monotonic() >= progress.retry_at.get(id_, 0):
                progress.starting[id_] = self._server.in_the_background(self._start(name, absent[id_]))
        if not absent:
            del self._progress[name]
        # A shadow that is still starting must not hold up a change of weights.
        missing = self._running.missing(record, progress.warm, passes_over=True) if record else []
        if record and not any(each.number in record.traffic.serving for each in missing):
            self._follow(record, progress.warm)

    def _follow(self, record: EndpointRecord, warm: Deployments) -> None:
        before = self._running.followed.get(record.name)
        if before is record and not warm:
            return
        is_news = bool(warm) or not before or before.traffic != record.traffic
        self._running.follow(record, warm)
        if is_news and self._running.is_stuck(record):
            EndpointLog(record.name).warning("this front goes on with what it had")
        elif is_news:
            self._rollouts.log_traffic(record)

    async def _start(self, name: str, version: VersionRecord) -> None:
        progress, id_, failures = self._progress[name], version.model.id, self._running.failures
        try:
            progress.warm[id_] = await self._running.start(name, version)
        except HaizenError as error:
            if failures.get(id_) != str(error):
                EndpointLog(name).warning(f"version {version.number} is passed over here: {error}")
            failures[id_], progress.retry_at[id_] = str(error), time.monotonic() + progress.patience
            if not isinstance(error, StateUnavailable):
                progress.patience = min(2 * progress.patience, _LAST_RETRY_SECONDS)
        finally:
            if progress.starting.get(id_) is asyncio.current_task():
                del progress.starting[id_]
        self._step(name)

    async def _ask_for(self, name: str) -> None:
        """A change through any front replaces the command line's model, as one through this front would."""
        try:
            if name in self._server.endpoints:
                await self._models.running(name)
        except KeyError:  # A change through this front has had it handed over meanwhile.
            return
        except Conflict:
            if self._outdated.get(name) is False:
                self._outdated[name] = True
                EndpointLog(name).warning("another front changed it; here the command line's goes on")
            return
        finally:
            self._asking.discard(name)
        if name in self._adoptions.shadowed:
            self._replace_the_command_lines(name)
            self._step(name)

    def _replace_the_command_lines(self, name: str) -> None:
        record = self._adoptions.shadowed[name]
        if name in self._server.endpoints:
            self._models.hand_over(name)
        self._adoptions.forget(name)
        self._rollouts.take_on(record, is_awaited=False)
