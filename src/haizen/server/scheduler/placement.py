"""What a server needs of other machines, in order to run its replicas there."""

from typing import TYPE_CHECKING, Protocol

from haizen.core.model_spec import CompileOrder
from haizen.core.settings import Scaling
from haizen.server.scheduler.deployment import Deployment

if TYPE_CHECKING:
    from haizen.server.scheduler.server import Server


class Cluster(Protocol):
    async def start(self, order: CompileOrder, deployment: Deployment, scaling: Scaling | None) -> None:
        """Any kind of source. Returns once a replica answers, or raises SetupError."""
        ...

    def on(self, server: "Server") -> "Cluster":
        """The same machines, for a private server."""
        ...

    async def leave(self) -> None:
        """After every deployment has stopped."""
        ...
