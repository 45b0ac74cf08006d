"""The routes and gRPC services of `haizen serve`: its own, and those of platforms that do not clash."""

import asyncio
from pathlib import Path
from typing import Any

from haizen.core.errors import BadInput, SetupError
from haizen.platforms.konduit.front.routes import konduit_routes
from haizen.platforms.sagemaker.front.container import Container, container_routes
from haizen.platforms.sagemaker.front.control_plane import control_plane_route
from haizen.platforms.sagemaker.front.invocations import Invocations
from haizen.platforms.sagemaker.front.runtime import runtime_routes
from haizen.platforms.torchserve.front.inference import routes_beside_others
from haizen.platforms.vertex.front.container import VertexContainer, vertex_container_routes
from haizen.platforms.vertex.front.rest import vertex_routes
from haizen.protocols.cohere.front.routes import cohere_routes
from haizen.protocols.huggingface.front.routes import huggingface_routes
from haizen.protocols.native.front.management import Devices, Management
from haizen.protocols.native.front.routes import native_routes
from haizen.protocols.open_inference.front.repository import Repository
from haizen.protocols.open_inference.front.rest import Rest
from haizen.protocols.openai.front.routes import openai_routes
from haizen.protocols.tfserving.front.config import models_in
from haizen.protocols.tfserving.front.configured import Configured
from haizen.protocols.tfserving.front.rest import rest_routes
from haizen.server.console.data import Managed
from haizen.server.control.control import Control
from haizen.server.control.sources.sources import Sources
from haizen.server.state.keys import Need
from haizen.server.transport.front import Port
from haizen.server.transport.grpc.extra import require_grpc
from haizen.server.transport.listener import Address
from haizen.server.transport.routing import Route


def all_routes(
    sources: Sources,
    control: Control,
    sagemaker: Container | None,
    vertex: VertexContainer | None,
    devices: Devices | None,
) -> list[Route]:
    server = sources.server
    invocations, open_inference = Invocations(server), Rest(server, Repository(sources))
    own = container_routes(sagemaker, sources, invocations) if sagemaker else []
    # TorchServe's routes come late, because /NAME/predict would match other platforms' paths.
    routes = [
        *native_routes(server, Managed(control.records, lambda: control.keys.are_needed)),
        *own,
        *invocations.routes(),
        *runtime_routes(invocations),
        *rest_routes(server),
        *open_inference.routes(),
        *vertex_routes(control),
        *konduit_routes(server),
        *Management(control, devices).routes(),
        control_plane_route(control),
        *openai_routes(server),
        *cohere_routes(server),
        *huggingface_routes(server),
        *(each for each in routes_beside_others(server) if each.path not in {route.path for route in own}),
        open_inference.last_route(),
    ]
    # The routes that Vertex AI's environment variables name replace any others with the same method and path.
    named = vertex_container_routes(vertex, server) if vertex else []
    taken = {(route.method, route.path) for route in named}
    return named + [route for route in routes if (route.method, route.path) not in taken]


def grpc_port(where: Address, sources: Sources, control: Control, configured: Configured) -> Port:
    require_grpc("--grpc-port", "grpc_health", "grpc_reflection")
    from haizen.platforms.vertex.front import grpc as vertex
    from haizen.protocols.open_inference.front import grpc as open_inference
    from haizen.protocols.protos import POOL
    from haizen.protocols.tfserving.front import grpc as tfserving
    from haizen.server.transport.grpc import standard
    from haizen.server.transport.grpc.guard import Guarded
    from haizen.server.transport.grpc.port import GrpcPort

    async def reload(config: Any) -> None:
        try:
            await server.to_its_end(configured.replace_with(models_in(config, Path.cwd())))
        except SetupError as error:
            raise BadInput(str(error)) from None

    server, closing = sources.server, asyncio.Event()
    names = [*tfserving.SERVICES, open_inference.SERVICE, vertex.SERVICE]
    services = [
        *tfserving.Services(server, reload).handlers(),
        open_inference.Service(server, Repository(sources)).handler(),
        vertex.vertex_service(control),
        standard.Health(server, names, closing).service(),
        *standard.reflection_services(names, POOL),
    ]
    needs: dict[str, Need] = dict.fromkeys((*standard.OPEN_METHODS, *open_inference.OPEN_METHODS), "nothing")
    needs |= dict.fromkeys((*tfserving.MANAGING_METHODS, *open_inference.MANAGING_METHODS), "manage")
    guarded = [Guarded(each, control.keys, needs) for each in services]
    return GrpcPort(where, guarded, server.limits.body_bytes, closing, budget=server.limits.queue_bytes)
