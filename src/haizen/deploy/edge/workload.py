"""One running version of a workload.

Its models can start beside those of another version. Its functions and cameras, which the methods here call
"the rest", can start only after the other version's have stopped.
"""

import asyncio
import contextlib
import dataclasses
import itertools
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from haizen.artifacts.kinds import MODEL, kind_for
from haizen.core.errors import SetupError
from haizen.core.model_spec import ModelSpec
from haizen.deploy.edge.cameras import camera_unit
from haizen.deploy.edge.functions import FunctionUnit
from haizen.deploy.edge.group import Workload
from haizen.deploy.edge.replies import Replies
from haizen.deploy.edge.router import Router
from haizen.deploy.edge.services import Services
from haizen.deploy.edge.unit import LIMITS, Unit
from haizen.platforms.greengrass.front.shadows import Shadows
from haizen.server.models.snapshots import Snapshots
from haizen.server.scheduler.deployment import Deployment
from haizen.server.scheduler.server import Server

_DRAIN_SECONDS = 10
_LOADING_SECONDS = 600
_PREPARING_SECONDS = 7200  # A small device may have to download and compile.
# A pinned function that takes no messages may loop for ever while it is imported. It counts as started once
# it has run for this long.
_PROBATION_SECONDS = 5


@dataclass(frozen=True)
class Site:
    """What every version of a device's workload shares."""

    device: str
    server: Server
    replies: Replies
    shadows: Shadows
    folder: Path  # Functions are unpacked here.
    # This returns the environment variables that tell the compiler where to cache these sources' builds.
    caching: Callable[[Iterable[str]], dict[str, str]]
    has_releases: bool  # A release's files never change, unlike those that a group file names.
    compile_lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    numbers: "itertools.count[int]" = field(default_factory=itertools.count)


class RunningWorkload:
    def __init__(self, workload: Workload, site: Site) -> None:
        self.workload, self._site = workload, site
        self._models = [self._model_unit(name, spec) for name, spec in workload.models.items()]
        self._units = {unit.name: unit for unit in self._models}
        self.router = Router(workload, self._units, site.replies, site.shadows)
        self._running = contextlib.AsyncExitStack()
        self._tasks: list[asyncio.Task[None]] = []
        self._make_the_rest()

    @property
    def problems(self) -> list[str]:
        return [problem for unit in self._units.values() if (problem := unit.problem or unit.last_error)]

    def _model_unit(self, name: str, spec: ModelSpec) -> Unit:
        server, order = self._site.server, spec.order(name)
        env = self._site.caching([spec.source]) | order.spec.env
        order = order.changed(env=env)
        limits = dataclasses.replace(LIMITS, load_timeout=spec.start_timeout or _LOADING_SECONDS)

        async def start(deployment: Deployment) -> None:
            # No snapshot is needed: a release's files never change, and a model runs from its cached build.
            if self._site.has_releases or kind_for(order) is MODEL:
                await server.start(order, deployment, spec.scaling())
            else:
                snapshots = Snapshots(server)
                await snapshots.start(server, await snapshots.take(order), deployment, spec.scaling())

        return Unit(server, name, limits, start)

    def _make_the_rest(self) -> None:
        site = self._site
        self._cameras = [camera_unit(site.server, *each) for each in self.workload.cameras.items()]
        self._functions = [
            FunctionUnit(
                site.server,
                name,
                function,
                site.folder / str(next(site.numbers)),
                {"AWS_IOT_THING_NAME": site.device}
                | site.caching([*function.models.values(), function.code]),
                site.compile_lock,
            )
            for name, function in self.workload.functions.items()
        ]
        self._units |= {unit.name: unit for unit in (*self._cameras, *self._functions)}

    def show_models(self) -> None:
        """Exposes the models to HTTP clients. Any other version of each must have stopped first."""
        for unit in self._models:
            self._site.server.attach(unit.deployment)

    async def prepare(self) -> None:
        """Starts the models and prepares the functions' files. On failure or cancellation it stops all."""
        try:
            for unit in self._models:
                async with self._site.compile_lock:
                    await _in_time(unit.name, unit.start())
            for function in self._functions:
                await _in_time(function.name, function.prepare())
        except BaseException:
            await self.stop()
            raise

    async def start_the_rest(self, is_on_trial: bool) -> None:
        """Starts the functions and cameras, and retries each in the background until it starts.

        If `is_on_trial`, this waits for each first attempt, and raises a SetupError if one fails.
        """
        for unit in self._functions:
            services = Services(unit.name, self.workload, self._units, self.router, self._site.shadows)
            self._running.callback((await asyncio.start_unix_server(services.attend, unit.socket)).close)
            self._running.callback(unit.socket.unlink, missing_ok=True)
            self._tasks.append(asyncio.create_task(unit.hold_to_its_memory()))
        units = [*self._cameras, *self._functions]
        self._tasks += [asyncio.create_task(unit.keep_trying()) for unit in units]
        if is_on_trial:
            for each in units:
                await self._see_it_start(each)
        self._tasks += [
            asyncio.create_task(self.router.follow_a_camera(each))
            for each in self.workload.subscriptions
            if each.source in self.workload.cameras
        ]

    async def _see_it_start(self, unit: Unit) -> None:
        function = self.workload.functions.get(unit.name)
        is_called = any(each.to == unit.name for each in self.workload.subscriptions)
        may_loop = function and function.pinned and not is_called
        seconds = _PROBATION_SECONDS if may_loop else function.start_timeout if function else None
        try:
            async with asyncio.timeout(seconds):
                await unit.was_tried.wait()
        except TimeoutError:
            if not may_loop:
                raise SetupError(
                    f"{unit.name} did not start within {seconds:g} s (its start_timeout)"
                ) from None
        if unit.problem:
            raise SetupError(unit.problem)

    async def stop_the_rest(self) -> None:
        """Stops the functions and cameras, after giving accepted messages time to be answered."""
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._tasks = []
        await self.router.drain(_DRAIN_SECONDS)
        await asyncio.gather(*(unit.stop() for unit in (*self._functions, *self._cameras)))
        await self._running.aclose()

    async def restart_the_rest(self) -> None:
        self._make_the_rest()
        await self.start_the_rest(is_on_trial=False)

    async def stop(self) -> None:
        await self.stop_the_rest()
        await asyncio.gather(*(unit.stop() for unit in self._models))
        await self.router.drain(1)  # Requests that were still waiting now publish their errors.


async def _in_time(name: str, work: Awaitable[object]) -> None:
    try:
        async with asyncio.timeout(_PREPARING_SECONDS):
            await work
    except TimeoutError:
        raise SetupError(f"{name} cannot start: it was not ready after {_PREPARING_SECONDS:,} s") from None
    except SetupError as error:
        is_named = str(error).startswith(f"{name} cannot start")
        raise SetupError(str(error) if is_named else f"{name} cannot start: {error}") from None
