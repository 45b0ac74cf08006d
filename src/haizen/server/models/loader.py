"""What rollouts and jobs need of the layer above, which knows the platforms."""

import asyncio
from typing import Protocol

from haizen.core.model_spec import CompileOrder
from haizen.core.settings import Scaling
from haizen.server.scheduler.deployment import Deployment
from haizen.server.scheduler.server import Server


class Models(Protocol):
    """What knows every kind of source, and runs the endpoints that the command line names."""

    copier: str  # The registered child function that writes a snapshot of a CompileOrder.
    scaling: Scaling | None
    compile_lock: asyncio.Lock  # Held while compiling, which times each build.

    def on(self, server: Server) -> "Models": ...

    def source_of(self, name: str) -> str: ...

    async def start_one(
        self, order: CompileOrder, deployment: Deployment, scaling: Scaling | None
    ) -> None: ...

    async def running(self, name: str) -> tuple[CompileOrder, bool]:
        """Its order, and whether its files are unchanged.

        Raises Conflict if it is not one model of one version, and KeyError once it has been handed over.
        """
        ...

    def hand_over(self, name: str) -> None: ...

    async def undeploy(self, name: str) -> None: ...
