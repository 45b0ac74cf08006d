"""A device's part in a fleet: hear of a release, fetch it, try it, and report."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Coroutine
from typing import Protocol

import msgspec
from msgspec.structs import replace

from haizen.core import strict
from haizen.core.errors import BadInput, HaizenError, SetupError
from haizen.core.model_spec import ModelSpec
from haizen.core.version import __version__
from haizen.deploy.edge.backoff import delays
from haizen.deploy.edge.fleet.fetch import FetchOrder, fetch
from haizen.deploy.edge.fleet.release import Release, Report, Topics, Unverified, public_keys, unsealed
from haizen.deploy.edge.fleet.release_store import ReleaseStore
from haizen.deploy.edge.group import Group, Workload
from haizen.deploy.edge.link import Link
from haizen.deploy.edge.outbox import Outbox
from haizen.deploy.edge.topics import BrokerLimits
from haizen.deploy.edge.workload import RunningWorkload
from haizen.deploy.edge.workload_rules import check_workload
from haizen.host import child
from haizen.host.log import log

_MAX_ATTEMPTS = 3
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 5, 300
_REASON_CHARACTERS = 1000


class Device(Protocol):
    link: Link
    outbox: Outbox

    @property
    def problems(self) -> list[str]: ...

    async def begin(self, workload: Workload) -> None: ...

    async def start_standby(self, workload: Workload) -> RunningWorkload: ...

    async def switch_to(self, new: RunningWorkload, commit: Callable[[], None]) -> None: ...


class Updater:
    def __init__(
        self, device: Device, group: Group, limits: BrokerLimits, release_store: ReleaseStore
    ) -> None:
        assert group.fleet
        self._device, self._group, self._limits, self._release_store = device, group, limits, release_store
        self._topics, self._keys = Topics(group.fleet.name), public_keys(group.fleet.keys)
        self.patterns = (self._topics.release(), self._topics.release(group.name), self._topics.roll_call)
        self._refusal = ""
        self._running: Release | None = None
        self._newest: Release | None = None
        self._has_news = asyncio.Event()
        record = release_store.record
        state = {"state": "failed", "reason": record.failure} if record.failure else {}
        self._report = replace(
            Report(record.current.version if record.current else 0, record.decided), **state
        )
        device.link.last_will = self._topics.online(group.name), b"0"
        device.link.on_connected = self._tell

    def _tell(self, **changes: object) -> None:
        self._report, device = replace(self._report, **changes), self._device
        if connection := device.link.connection:
            report = replace(
                self._report,
                reason=self._report.reason[:_REASON_CHARACTERS],
                problems=tuple(
                    each[:_REASON_CHARACTERS] for each in (self._refusal, *device.problems[:10]) if each
                ),
                waiting=device.outbox.waiting,
                dropped=device.outbox.dropped,
                time=time.time(),
                haizen=__version__,
            )
            connection.publish(
                self._topics.report(self._group.name), msgspec.json.encode(report), retain=True
            )
            connection.publish(self._topics.online(self._group.name), b"1", retain=True)

    def takes(self, topic: str, payload: bytes) -> bool:
        if topic == self._topics.roll_call:
            self._tell()
        elif topic in self.patterns and payload:
            self._hear_of(payload)
        return topic.startswith(f"haizen/{self._topics.fleet}/")

    def _hear_of(self, message: bytes) -> None:
        known = max(self._release_store.record.decided, self._newest.version if self._newest else 0)
        try:
            release = unsealed(message, self._keys)
        except Unverified as error:
            # Anyone may have sent this message, so it is not stored and cannot interrupt an update.
            if not 0 < error.version <= known:
                self._refusal = f"a release is refused: {error}"
                log.warning(f"{self._refusal}")
                self._tell(refused=error.version)
            return
        is_ours = release.fleet == self._topics.fleet and self._group.name in (
            release.devices or [self._group.name]
        )
        if is_ours and release.version > known:
            self._newest, self._refusal = release, ""
            self._has_news.set()

    def _workload_of(self, release: Release) -> Workload:
        try:
            workload = (
                self._group.alone()
                if release.workload is None
                else strict.convert(release.workload, Workload)
            )
            models = {name: strict.convert(spec, ModelSpec) for name, spec in release.models.items()}
            workload = replace(workload, models=workload.models | models)
            check_workload(workload, self._group.name, self._limits)
        except BadInput as error:
            raise SetupError(f"its group does not fit this device: {error}") from None
        return workload.with_files(self._release_store.path_of)

    async def begin(self) -> None:
        """Runs the newest stored release that starts, or else the group file. `run` retries a current release
        that failed here.
        """
        record = self._release_store.record
        for release in filter(None, (record.current, record.previous)):
            try:
                await self._device.begin(self._workload_of(release))
            except SetupError as error:
                log.warning(f"release {release.version} no longer starts: {error}")
                self._tell(update=release.version, state="failed", reason=f"it no longer starts: {error}")
            else:
                log.info(f"running release {release.version}")
                self._running = release
                return self._tell(version=release.version)
        await self._device.begin(self._group)
        return self._tell(version=0)

    async def run(self) -> None:
        pauses = delays(_LONGEST_RETRY_SECONDS)
        while True:
            # A release that failed at startup is retried, since the network or a mount may have been late.
            fallen = (
                self._release_store.record.current
                if self._release_store.record.current != self._running
                else None
            )
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_FIRST_RETRY_SECONDS + next(pauses) if fallen else None):
                    await self._has_news.wait()
            release = self._newest if self._has_news.is_set() else fallen
            self._has_news.clear()
            assert release
            try:
                if running_workload := await self._unless_overtaken(self._make_ready(release)):
                    await self._switch(release, running_workload)
            except HaizenError as error:
                log.warning(f"release {release.version} failed, so the old version stays: {error}")
                with contextlib.suppress(SetupError):
                    self._decide(release, failure=str(error))
                self._tell(state="failed", reason=str(error))
            if not self._has_news.is_set():  # A newer release may need the same files.
                await asyncio.to_thread(self._release_store.tidy)

    async def _unless_overtaken(
        self, making: Coroutine[None, None, RunningWorkload]
    ) -> RunningWorkload | None:
        work, news = asyncio.create_task(making), asyncio.create_task(self._has_news.wait())
        try:
            await asyncio.wait([work, news], return_when=asyncio.FIRST_COMPLETED)
        finally:
            work.cancel()
            news.cancel()
            await asyncio.wait([work, news])
        return None if work.cancelled() else work.result()

    async def _make_ready(self, release: Release) -> RunningWorkload:
        self._tell(update=release.version, state="downloading", reason="")
        log.info(f"fetching release {release.version}")
        self._check_it_loses_nothing(release)
        workload = self._workload_of(release)
        fetch_order, pauses = (
            FetchOrder(release.files, str(self._release_store.files)),
            delays(_LONGEST_RETRY_SECONDS),
        )
        while obstacle := await child.call_async(fetch, fetch_order, str):
            if obstacle != self._report.reason:
                log.warning(f"{obstacle}; trying again")
                self._tell(reason=obstacle)
            await asyncio.sleep(next(pauses))

        record = self._release_store.record
        attempts = record.attempts if record.trying == release.version else 0
        if attempts >= _MAX_ATTEMPTS:
            raise SetupError(f"the agent ended {attempts} times while trying it; is there enough memory?")
        self._release_store.change(trying=release.version, attempts=attempts + 1)
        self._tell(state="trying", reason="")
        return await self._device.start_standby(workload)

    def _check_it_loses_nothing(self, release: Release) -> None:
        """A release of one model repeats the last release, which its publisher had from the broker."""
        last = self._release_store.record.current
        if (
            last
            and release.workload is None
            and (last.workload is not None or last.models.keys() - release.models.keys())
        ):
            raise SetupError(
                f"it has only {', '.join(release.models)}, and would undo the rest of release "
                f"{last.version}, which the broker no longer has for all; "
                "publish the whole group"
            )

    async def _switch(self, release: Release, running_workload: RunningWorkload) -> None:
        await self._device.switch_to(
            running_workload,
            lambda: self._decide(release, current=release, previous=self._running, failure=""),
        )
        self._running = release
        log.info(f"running release {release.version}")
        self._tell(version=release.version, state="running")

    def _decide(self, release: Release, **outcome: object) -> None:
        self._release_store.change(
            decided=max(release.version, self._release_store.record.decided), attempts=0, **outcome
        )
