"""Join a Ray cluster."""

from haizen.core.errors import SetupError
from haizen.serving.cluster import Cluster
from haizen.serving.server import Server


async def join_ray(address: str, server: Server) -> Cluster:
    raise SetupError("--ray is not built yet")
