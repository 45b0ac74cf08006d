"""The agent that `haizen edge` runs. It keeps one workload running between the broker and the spool."""

import asyncio
import contextlib
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

from filelock import FileLock, Timeout

from haizen.app.build import build_server
from haizen.core.errors import SetupError
from haizen.core.settings import MB
from haizen.deploy.edge.broker import Broker
from haizen.deploy.edge.fleet.release_store import ReleaseStore
from haizen.deploy.edge.fleet.updater import Updater
from haizen.deploy.edge.group import BROKER, Group, Workload
from haizen.deploy.edge.group_file import on_this_device
from haizen.deploy.edge.http import http_port
from haizen.deploy.edge.inbox import Inbox
from haizen.deploy.edge.link import Link
from haizen.deploy.edge.outbox import Outbox
from haizen.deploy.edge.receipts import Receipt
from haizen.deploy.edge.replies import Replies
from haizen.deploy.edge.spool import Spool
from haizen.deploy.edge.topics import without_overlaps
from haizen.deploy.edge.unit import LIMITS
from haizen.deploy.edge.workload import RunningWorkload, Site
from haizen.host.files import private_folder
from haizen.host.log import log
from haizen.host.memory import FRUGAL, settle_after_loading
from haizen.platforms.greengrass.front.shadows import Shadows
from haizen.server.scheduler.config import ServerConfig
from haizen.server.transport.front import Port, serve_until_signalled

_FLUSH_SECONDS = 3


class Agent:
    def __init__(self, group: Group, broker: Broker, base: Path, folder: Path, spool: Spool) -> None:
        """The group's relative paths are resolved against `base`, and `folder` holds the device's state."""
        self._group, self._base = group, base
        self.server = build_server(ServerConfig(LIMITS, worker_environment=FRUGAL))
        self.outbox = Outbox(spool, broker.limits)
        self.link = Link(broker, group, self.outbox, self._on_message)
        release_store, shadows = ReleaseStore(folder), Shadows(folder / "shadows.json")
        replies = Replies(self.outbox.send, spool.has_room)
        self._site = Site(
            group.name,
            self.server,
            replies,
            shadows,
            folder / "work",
            release_store.caching,
            bool(group.fleet),
        )
        self._updater = Updater(self, group, broker.limits, release_store) if group.fleet else None
        self._running_workload = RunningWorkload(Workload(), self._site)
        self._inbox = Inbox(lambda *message: self._running_workload.router.route(BROKER, *message))
        self._is_closing = asyncio.Event()

    @property
    def problems(self) -> list[str]:
        return [*self.link.problems.values(), *self.outbox.problems, *self._running_workload.problems]

    def _on_message(self, topic: str, payload: bytes, is_retained: bool, receipt: Receipt) -> None:
        if not (self._updater and self._updater.takes(topic, payload)):
            self._inbox.put(topic, payload, is_retained, receipt)

    async def _listen_for(self, *running_workloads: RunningWorkload) -> None:
        own = self._updater.patterns if self._updater else ()
        await self.link.listen_to(
            without_overlaps(
                [
                    *own,
                    *(
                        each
                        for running_workload in running_workloads
                        for each in running_workload.workload.patterns
                    ),
                ]
            )
        )

    def _running_workload_for(self, workload: Workload) -> RunningWorkload:
        return RunningWorkload(on_this_device(workload, self._group.name, self._base), self._site)

    async def begin(self, workload: Workload) -> None:
        """Starts a workload when none is running. Each message waits until its target has started."""
        running_workload = self._running_workload = self._running_workload_for(workload)
        running_workload.show_models()
        with contextlib.suppress(SetupError):  # The link retries, and logs what fails.
            await self._listen_for(running_workload)
        await running_workload.prepare()
        await running_workload.start_the_rest(is_on_trial=False)

    async def start_standby(self, workload: Workload) -> RunningWorkload:
        """Prepares a workload to take over. The running one is untouched, so this may be cancelled."""
        await (running_workload := self._running_workload_for(workload)).prepare()
        return running_workload

    async def switch_to(self, new: RunningWorkload, commit: Callable[[], None]) -> None:
        """Replaces the running workload with `new`. If this raises, the old workload is running again.

        The caller's `commit` must make the change survive a restart.
        """
        old = self._running_workload
        try:
            with self._inbox.holding():
                await self._listen_for(old, new)
                await old.stop_the_rest()
                try:
                    await new.start_the_rest(is_on_trial=True)
                    commit()
                except SetupError:
                    await new.stop_the_rest()
                    await old.restart_the_rest()
                    raise
                self._running_workload = new
                new.show_models()
        except SetupError:
            await new.stop()
            raise
        finally:
            with contextlib.suppress(SetupError):
                await self._listen_for(self._running_workload)
        await old.stop()

    async def start(self) -> None:
        self.server.in_the_background(self.outbox.watch())
        await (self._updater.begin() if self._updater else self.begin(self._group))
        workload = self._running_workload.workload
        parts: dict[str, Iterable[str]] = {
            "model": workload.models,
            "function": workload.functions,
            "camera": workload.cameras,
        }
        listed = ", ".join(f"the {kind} {name}" for kind, names in parts.items() for name in names)
        log.info(f"{self._group.name} is ready, with {listed or 'nothing to run yet'}")
        settle_after_loading()
        if self._updater:
            await self._updater.run()

    async def run(self) -> None:
        linked = asyncio.create_task(self.link.run())
        linked.add_done_callback(lambda _: self.close())
        await self._is_closing.wait()
        self.link.stop_taking()
        await self._running_workload.stop()
        with contextlib.suppress(TimeoutError, SetupError):
            async with asyncio.timeout(_FLUSH_SECONDS):
                await self.outbox.flush()
                if self.link.connection and self.link.last_will:
                    await self.link.connection.deliver(*self.link.last_will, retain=True)
        linked.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await linked

    def close(self) -> None:
        self._is_closing.set()


async def run_agent(group: Group, broker: Broker, base: Path) -> None:
    broker.context()  # Bad TLS files are reported now, since retrying would not fix them.
    folder = private_folder("edge", group.name)
    try:
        lock = FileLock(folder / "lock").acquire(timeout=0)
    except Timeout:
        raise SetupError(
            f"an agent named {group.name} is running already; give this group its own `name`"
        ) from None
    with lock, contextlib.closing(Spool(folder / "spool.db", int(group.spool_mb * MB))) as spool:
        shutil.rmtree(folder / "work", ignore_errors=True)
        if spool.waiting or spool.dropped:
            log.info(f"the spool holds {spool.waiting:,} messages, and has dropped {spool.dropped:,} in all")
        agent = Agent(group, broker, base, folder, spool)
        ports: list[Port] = [agent]
        if group.http is not None:
            ports.append(http_port(group.http, agent.server, agent.outbox, agent.link))
        await serve_until_signalled(agent.server, ports, agent.start())
