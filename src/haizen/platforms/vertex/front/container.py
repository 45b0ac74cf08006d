"""Vertex AI's container contract: the AIP_ variables."""

import os
from dataclasses import dataclass

from haizen.artifacts.kinds import ROUTINE_VARIABLES
from haizen.core.errors import SetupError
from haizen.core.messages import Request, Result, Target, json_result
from haizen.core.model_spec import ModelSpec
from haizen.host.variables import whole_number
from haizen.platforms.vertex.common import IN_A_CONTAINER, REST_CODEC, google_error
from haizen.server.scheduler.deployment import Deployment
from haizen.server.scheduler.server import Server
from haizen.server.transport.bodies import BodyReader
from haizen.server.transport.calls import HttpCall, Routes
from haizen.server.transport.routing import Route


@dataclass(frozen=True)
class VertexContainer:
    port: int
    health_routes: tuple[str, ...]
    predict_route: str


def find_vertex_container() -> VertexContainer | None:
    given = {name: value for name, value in os.environ.items() if name.startswith("AIP_") and value}
    if not given.keys() & {"AIP_HTTP_PORT", "AIP_PREDICT_ROUTE", "AIP_HEALTH_ROUTE", "AIP_STORAGE_URI"}:
        return None
    port = whole_number("AIP_HTTP_PORT", 65535) or 8080
    for name in given.keys() & {"AIP_HEALTH_ROUTE", "AIP_PREDICT_ROUTE"}:
        if given[name][0] != "/" or not set(given[name]).isdisjoint("{}? "):
            raise SetupError(f"{name} must be a path such as /predict; got {given[name][:60]!r}")
        given[name] = given[name].rstrip("/") or "/"
    ids = (given.get(name, "1") for name in ("AIP_ENDPOINT_ID", "AIP_DEPLOYED_MODEL_ID"))
    default = "/v1/endpoints/{}/deployedModels/{}".format(*ids)
    health = (given["AIP_HEALTH_ROUTE"],) if "AIP_HEALTH_ROUTE" in given else (default, f"{default}:predict")
    return VertexContainer(port, health, given.get("AIP_PREDICT_ROUTE", f"{default}:predict"))


def model_in_the_environment() -> ModelSpec:
    """Returns the model that the environment names, with an empty source if none. A routine's code is in the
    working directory.
    """
    storage = os.environ.get("AIP_STORAGE_URI", "")
    if any(map(os.environ.get, ROUTINE_VARIABLES)):
        chosen = {name: os.environ[name] for name in ROUTINE_VARIABLES if os.environ.get(name)}
        return ModelSpec(source=".", artifacts=storage or None, env=chosen)
    return ModelSpec(source=storage)


def vertex_container_routes(container: VertexContainer, server: Server) -> list[Route]:
    async def health(call: HttpCall) -> Result:
        return json_result({}, 200 if server.is_ready() else 503)

    async def predict(call: HttpCall) -> Result:
        def request(body: bytes, deployment: Deployment) -> Request:
            target = Target(deployment.name, deployment.number, IN_A_CONTAINER, deployment.limits.body_bytes)
            return Request(body, call.headers, target.packed(), REST_CODEC)

        endpoint = server.endpoint(None)
        return await call.ask(endpoint, endpoint.choose, request)

    route = Routes(BodyReader(server.limits), google_error)
    checks = [route("GET", path, health, "nothing") for path in container.health_routes]
    return [*checks, route("POST", container.predict_route, predict)]
