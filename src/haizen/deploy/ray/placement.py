"""A server whose replicas run on a Ray cluster."""

import asyncio
import functools
import shutil
import sys

from haizen.artifacts.kinds import PIPELINE, kind_for
from haizen.core.errors import SetupError
from haizen.core.model_spec import CompileOrder
from haizen.core.settings import START_SECONDS, Scaling
from haizen.deploy.ray import messages
from haizen.deploy.ray.artifacts import packed
from haizen.deploy.ray.driver_client import require_ray
from haizen.deploy.ray.remote_process import RemoteProcess
from haizen.deploy.ray.replica_actors import Ray, ReplicaActors
from haizen.host.log import EndpointLog
from haizen.server.scheduler.cores import CoreBudget
from haizen.server.scheduler.deployment import Deployment
from haizen.server.scheduler.server import Server
from haizen.server.scheduler.worker import Spawned, Worker


async def join_ray(address: str) -> "RayPlacement":
    require_ray()
    await (ray := Ray(address)).join()
    return RayPlacement(ray)


class RayPlacement:
    is_local = False

    def __init__(self, ray: Ray) -> None:
        self._ray = ray

    async def close(self) -> None:
        await self._ray.leave()

    async def start(
        self, server: Server, order: CompileOrder, deployment: Deployment, scaling: Scaling | None
    ) -> None:
        name, folder = deployment.name, server.scratch.new_path()
        artifact = await packed(order, folder)
        deployment.after_stopping = functools.partial(asyncio.to_thread, shutil.rmtree, folder, True)
        deployment.budget = CoreBudget(sys.maxsize)  # Remote replicas use none of the front's cores.
        wanted = messages.PlacementRequest(artifact, order.spec.resources)
        actors = ReplicaActors(self._ray, name, wanted, order.spec.start_timeout or START_SECONDS)
        worker_config = messages.WorkerConfig(
            name,
            artifact.model,
            deployment.limits,
            server.config.autotune,
            dict(server.config.worker_environment),
            server.config.niceness,
        )
        on_line, own_count = server.lines_of(deployment), 1
        report = server.metrics.count_steps if kind_for(order) is PIPELINE else server.config.on_report

        def on_spawned(spawned: Spawned, host: str) -> None:
            nonlocal own_count
            own_count, own = spawned.launch.workers, spawned.limits
            deployment.set_times(own.timeout, own.hang_timeout, own.hang_setting)
            deployment.take_version(spawned.launch.version)
            EndpointLog(name).info(f"a worker starts on {host}")

        def new_replica() -> Worker:
            return Worker(
                RemoteProcess(actors, worker_config, on_spawned), on_line, functools.partial(report, name)
            )

        try:
            # A compiled model's worker uses all of its node's cores, so a second on a node gains nothing.
            if not scaling and artifact.model.copy and artifact.model.copy.is_compiled:
                scaling = Scaling(1, max(await self._ray.count_nodes(), 1))
            await deployment.start(new_replica, scaling or Scaling())
            if not scaling:
                await deployment.pool.resize(own_count)
        except SetupError as error:
            raise SetupError(f"{name} cannot start: {error}") from error
