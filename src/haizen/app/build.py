"""The one function that builds a server, and the placement that runs its workers on this machine."""

import asyncio

from haizen.artifacts.kinds import PIPELINE, PROGRAM, ROUTINE, kind_for
from haizen.core.model_spec import CompileOrder
from haizen.core.settings import Scaling
from haizen.platforms.sagemaker.front.detect import may_be_an_archive
from haizen.platforms.sagemaker.front.hosting import start_archive
from haizen.server.pipelines.hosting import PipelineStart
from haizen.server.scheduler.config import ServerConfig
from haizen.server.scheduler.deployment import Deployment
from haizen.server.scheduler.server import Placement, Server


def build_server(config: ServerConfig, placement: Placement | None = None) -> Server:
    """Builds a server, which the caller must stop. Its workers run here unless `placement` is given."""
    return Server(config, placement or LocalPlacement())


async def is_like_an_archive(order: CompileOrder) -> bool:
    """Returns whether the source may be a SageMaker archive. Only unpacking it tells for sure."""
    return kind_for(order) not in (PROGRAM, ROUTINE, PIPELINE) and await asyncio.to_thread(
        may_be_an_archive, order.source, order.spec.env
    )


class LocalPlacement:
    is_local = True

    async def start(
        self, server: Server, order: CompileOrder, deployment: Deployment, scaling: Scaling | None
    ) -> None:
        if await is_like_an_archive(order):
            if (inside := await start_archive(server, order, deployment, scaling)) is None:
                return
            order = inside
        await start_by_kind(server, order, deployment, scaling)

    async def close(self) -> None:
        """Does nothing, because local workers leave no resource behind."""


async def start_by_kind(
    server: Server, order: CompileOrder, deployment: Deployment, scaling: Scaling | None
) -> None:
    """Starts a source that is known not to be a SageMaker archive, as a pipeline or as plain workers."""
    if kind_for(order) is PIPELINE:
        await PipelineStart(server, order, deployment, needs_only_a_launch).run(scaling)
    else:
        await server.start_workers(deployment, await server.prepare(order), scaling)


async def needs_only_a_launch(order: CompileOrder) -> bool:
    return kind_for(order) is not PIPELINE and not await is_like_an_archive(order)
