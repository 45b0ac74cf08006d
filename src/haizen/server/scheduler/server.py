"""The endpoints of one front, whatever protocols reach them."""

import asyncio
import contextlib
import contextvars
import dataclasses
import functools
import shutil
import sys
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from typing import Any, Protocol, TypeVar
from uuid import uuid4

from haizen.artifacts.kinds import kind_for
from haizen.core.errors import Forbidden, NotFound, SetupError
from haizen.core.model_spec import CompileOrder
from haizen.core.predictor import Launch
from haizen.core.redaction import text_without_keys
from haizen.core.settings import Limits, Scaling
from haizen.core.strict import hint
from haizen.host import child, cpu
from haizen.host.json_log import json_log
from haizen.host.scratch import Scratch
from haizen.server.scheduler.channels import OnLine
from haizen.server.scheduler.config import ServerConfig
from haizen.server.scheduler.cores import CoreBudget
from haizen.server.scheduler.deadlines import times_for
from haizen.server.scheduler.deployment import Deployment
from haizen.server.scheduler.endpoint import Endpoint
from haizen.server.scheduler.eviction_group import EvictionGroup
from haizen.server.scheduler.gauges import watch_the_memory, watch_the_replicas, watch_the_versions
from haizen.server.scheduler.idle_capacity import IdleCapacity
from haizen.server.scheduler.load_shedding import LoadShedder
from haizen.server.scheduler.local_process import LocalProcess
from haizen.server.scheduler.memory_budget import MemoryBudget
from haizen.server.scheduler.replica import Replica
from haizen.server.scheduler.worker import Worker
from haizen.server.state.keys import SCOPE
from haizen.server.telemetry.logs import Logs
from haizen.server.telemetry.metrics import Metrics

T = TypeVar("T")
D = TypeVar("D", bound=Deployment)
STEP_MARK = "/"  # This separates the two parts of a private deployment's name: ENDPOINT/STEP.
OnReport = Callable[[Any], None]
_UNPACKED = "HAIZEN_UNPACKED"  # This variable of a launch names a folder that is deleted with its deployment.
# The eviction group of the model that this task is starting, which its private deployments join.
_EVICTION_GROUP: contextvars.ContextVar[EvictionGroup | None] = contextvars.ContextVar(
    "eviction group", default=None
)


class Placement(Protocol):
    """Where a server's workers run: on this machine, or on a cluster."""

    is_local: bool

    async def start(
        self, server: "Server", order: CompileOrder, deployment: Deployment, scaling: Scaling | None
    ) -> None:
        """Starts any kind of source as the given deployment, and returns once a replica can answer.

        It raises SetupError if no replica can start, and the caller must then stop the deployment. Each new
        worker reads the order's files again, so those files must not change.
        """
        ...

    async def close(self) -> None:
        """The server calls this after every deployment has stopped."""
        ...


def with_its_settings(launch: Launch, order: CompileOrder) -> Launch:
    return dataclasses.replace(
        launch, environment={**order.spec.env, **launch.environment}, autotune=order.autotune
    )


class Server:
    def __init__(self, config: ServerConfig, placement: Placement) -> None:
        """Use `app.build.build_server` to make a server."""
        self.config, self.placement = config, placement
        self.limits = limits = config.limits
        self.main = config.main
        self.metrics = Metrics()
        self.endpoints: dict[str, Endpoint] = {}
        # Other names for endpoints, such as an archive's own for its model.
        self.aliases: dict[str, str] = {}
        # For each archive of several models, this maps the archive's name for a model to that model's
        # endpoint.
        self.archive_models: dict[str, Mapping[str, str]] = {}
        self.awaits_its_config = self.is_stopping = False
        # Only one compile runs at a time, because a compile times each build.
        self.compile_lock = asyncio.Lock()
        self.at_stop = contextlib.AsyncExitStack()  # `stop` closes this once every worker has ended.
        self.at_stop.push_async_callback(placement.close)
        self.logs = Logs()
        self.scratch = Scratch()
        self._budget = CoreBudget(cpu.cores())
        # Users' code has no limit on cores. This budget only counts, so that a batch knows whether it runs
        # alone.
        self._user_budget = CoreBudget(sys.maxsize)
        self._idle_capacity = IdleCapacity(cpu.cores())
        self._memory = MemoryBudget(limits.memory_bytes) if limits.memory_bytes else None
        # If this is a private server inside another model, this is that model's eviction group.
        self._owner: EvictionGroup | None = None
        if self._memory:
            watch_the_memory(self.metrics, self._memory)
        self._detached: set[Deployment] = set()  # The deployments that are warming up or draining.
        self._tasks: set[asyncio.Task[Any]] = set()
        watch_the_replicas(self.metrics, lambda: [each for each in self.deployments() if not each.is_retired])
        if config.names_versions:
            watch_the_versions(self.metrics, self.endpoints)

    def private(self, limits: Limits, niceness: int = 0) -> "Server":
        """Returns a server that clients cannot see, which shares this one's cores, memory and placement."""
        config = ServerConfig(
            dataclasses.replace(limits, sheds_load=False, memory_bytes=None),
            self.config.autotune,
            niceness=niceness or self.config.niceness,
            on_line=self.config.on_line,
        )
        other = Server(config, self.placement)
        other.at_stop.pop_all()  # Only this server may close the shared placement.
        other._memory, other._owner = self._memory, _EVICTION_GROUP.get()
        other._budget, other._idle_capacity = self._budget, self._idle_capacity
        return other

    def is_ready(self) -> bool:
        return not self.awaits_its_config and not any(
            each.holds_up_readiness for each in self.endpoints.values()
        )

    def add(self, name: str) -> Endpoint:
        """Adds an endpoint, which answers 503 until its deployment has started."""
        if name in self.endpoints:
            raise SetupError(f"two models are named {name!r}; name them yourself, as in NAME=SOURCE")
        self.attach(self.detached(name))
        return self.endpoints[name]

    def detached(self, name: str, limits: Limits | None = None) -> Deployment:
        """Returns a new deployment that no client sees. The caller must attach or discard it."""
        return self.detached_as(Deployment, name, limits)

    def detached_as(self, kind: type[D], name: str, limits: Limits | None = None) -> D:
        deployment = kind(name, limits or self.limits, self._budget, self._idle_capacity, self.metrics)
        deployment.names_its_version = self.config.names_versions
        if self.limits.sheds_load and STEP_MARK not in name:
            deployment.shedder = LoadShedder(name, deployment.limits)
        if self._memory:
            joined = self._owner or (_EVICTION_GROUP.get() if STEP_MARK in name else None)
            deployment.eviction_group = joined or self._memory.new_eviction_group(name)
            _EVICTION_GROUP.set(deployment.eviction_group)
        self._detached.add(deployment)
        return deployment

    def attach(self, deployment: Deployment) -> None:
        self._detached.discard(deployment)
        if endpoint := self.endpoints.get(deployment.name):
            endpoint.deployments.append(deployment)
        else:
            self.endpoints[deployment.name] = Endpoint(deployment.name, deployment, self.metrics)

    async def discard(self, deployment: Deployment) -> None:
        await deployment.stop()
        self._detached.discard(deployment)
        if all(each.name != deployment.name for each in self.deployments()):
            self.metrics.forget(deployment.name)

    def remove(self, deployment: Deployment) -> Coroutine[Any, Any, None]:
        """Hides the deployment from clients at once. The caller must await the result, which drains it."""
        endpoint = self.endpoints[deployment.name]
        endpoint.deployments.remove(deployment)
        deployment.is_retired, deployment.watch = True, None
        if not endpoint.deployments:
            del self.endpoints[deployment.name]
            self.metrics.forget(deployment.name)
        elif endpoint.deployment is deployment:
            endpoint.deployment = endpoint.deployments[0]
        self._detached.add(deployment)
        return self.drain(deployment)

    async def drain(self, deployment: Deployment) -> None:
        """Stops a detached deployment once its requests are answered, or once their time is up."""
        grace = max(self.limits.timeout, deployment.limits.hang_timeout)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(grace):
                await deployment.scale(0)
        await deployment.stop()
        self._detached.discard(deployment)

    def in_the_background(self, work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        """Runs `work` as a task, which is cancelled when the server stops."""
        # The empty context keeps the calling request's key from limiting the task.
        task = asyncio.create_task(work, context=contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def to_its_end(self, change: Coroutine[Any, Any, T]) -> Awaitable[T]:
        """Runs a change to completion even if the caller is cancelled, so that it is never left half done."""
        return asyncio.shield(self.in_the_background(change))

    async def start(self, order: CompileOrder, deployment: Deployment, scaling: Scaling | None) -> None:
        """See `Placement.start`."""
        if order.spec.timeout:
            deployment.take_timeout(order.spec.timeout)
        await self.placement.start(self, order, deployment, scaling)

    async def prepare(self, order: CompileOrder) -> Launch:
        kind = kind_for(order)
        folder = str(self.scratch.new_path()) if kind.is_unpacked else ""
        order = dataclasses.replace(order, output=folder or order.output)
        try:
            launch = await child.call_async(kind.prepare, order, Launch, order.spec.env)
        except BaseException:
            if folder:
                shutil.rmtree(folder, ignore_errors=True)
            raise
        if folder:
            launch = dataclasses.replace(launch, environment=launch.environment | {_UNPACKED: folder})
        return with_its_settings(launch, order)

    async def start_workers(
        self,
        deployment: Deployment,
        launch: Launch,
        scaling: Scaling | None,
        on_report: OnReport | None = None,
    ) -> None:
        launch = self.fitted(deployment, launch)
        if unpacked := launch.environment.get(_UNPACKED):
            deployment.folders.append(unpacked)
        scaling = scaling or Scaling(launch.workers, launch.workers, is_minimum_given=False)
        if self._memory and deployment.eviction_group and not deployment.reservation:
            is_private = bool(self._owner) or STEP_MARK in deployment.name
            deployment.reservation = self._memory.new_reservation(
                deployment, deployment.eviction_group, is_private, scaling.is_pinned
            )
        try:
            await deployment.start(self.workers_for(deployment, launch, on_report), scaling)
        except SetupError as error:
            if STEP_MARK in deployment.name:  # The step's pipeline adds the step's name to the error.
                raise
            raise SetupError(f"{deployment.name} cannot start: {error}") from error

    def fitted(self, deployment: Deployment, launch: Launch) -> Launch:
        """The launch gets the server's variables, and the deployment gets the launch's limits."""
        deployment.set_times(*times_for(launch, deployment.limits, deployment.own_timeout))
        return dataclasses.replace(
            launch, environment={**launch.environment, **self.config.worker_environment}
        )

    def workers_for(
        self, deployment: Deployment, launch: Launch, on_report: OnReport | None = None
    ) -> Callable[[], Replica]:
        deployment.take_version(launch.version)
        deployment.budget = self._user_budget if launch.is_user_code else self._budget
        on_line, launch = self.lines_of(deployment), self.with_its_autotune(deployment, launch)
        on_report = on_report or functools.partial(self.config.on_report, deployment.name)
        return lambda: Worker(
            LocalProcess(launch, deployment.limits, self.config.niceness), on_line, on_report
        )

    def lines_of(self, deployment: Deployment) -> OnLine:
        """Returns the callback that logs each line that the deployment's workers print."""
        endpoint, _, step = deployment.name.partition(STEP_MARK)

        def on_line(line: str, request_ids: list[str]) -> None:
            line = text_without_keys(line)
            if as_json := json_log():
                as_json.from_a_worker(line, request_ids, endpoint, step, deployment.version)
            self.logs.add(endpoint, f"[{step}] {line}" if step else line, deployment.version)
            self.config.on_line(deployment.name, line)

        return on_line

    def with_its_autotune(self, deployment: Deployment, launch: Launch) -> Launch:
        autotune = launch.autotune.over(self.config.autotune)
        if autotune.optimize:
            deployment.live_samples = deployment.live_samples or self.scratch.path_for(
                f"samples-{uuid4().hex}"
            )
        scratch = str(deployment.live_samples or "")
        autotune = autotune.changed(name=deployment.name, scratch=scratch)
        return dataclasses.replace(launch, autotune=autotune)

    def deployments(self) -> list[Deployment]:
        return [
            *(each for endpoint in self.endpoints.values() for each in endpoint.deployments),
            *self._detached,
        ]

    def grace(self) -> float:
        """Seconds that requests in flight get when the server stops."""
        return max([self.limits.timeout, *(each.limits.hang_timeout for each in self.deployments())])

    async def stop(self) -> None:
        self.is_stopping = True
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await asyncio.gather(*(each.stop() for each in self.deployments()))
        await self.at_stop.aclose()
        self.scratch.remove()

    def visible(self) -> dict[str, Endpoint]:
        """The endpoints that this request's key may call."""
        scope = SCOPE.get()
        return self.endpoints if scope is None else {n: e for n, e in self.endpoints.items() if n in scope}

    def check_scope(self, name: str) -> None:
        """Refuses a name outside the key's scope, existing or not, so that a key learns no other names."""
        if (scope := SCOPE.get()) is not None and name not in scope:
            raise Forbidden(f"this key may not call {name[:100]!r}; it is for: {', '.join(scope)}")

    def endpoint(self, name: str | None) -> Endpoint:
        """Returns the endpoint if this request's key may call it.

        None means the main or the only endpoint.
        """
        endpoints = self.visible()
        if name is None and len(endpoints) == 1 and self.main in (None, *endpoints):
            return next(iter(endpoints.values()))
        if name in endpoints:
            return endpoints[name]
        if (other := self.main if name is None else self.aliases.get(name)) in endpoints:
            return endpoints[other]
        if named := name or self.main:
            self.check_scope(named)
        if name is not None:
            advice = f"; {hint(name, endpoints, 'models')}" if endpoints else ""
            raise NotFound(f"there is no model named {name[:100]!r}{advice}")
        if not endpoints:
            raise NotFound("no model is loaded")
        if self.main and self.main not in self.endpoints:
            raise NotFound(
                f"{self.main} is not loaded; name another, as in /predict/NAME: {', '.join(endpoints)}"
            )
        raise NotFound(f"several models are served, so name one, as in /predict/NAME: {', '.join(endpoints)}")
