"""/v2: the Open Inference Protocol over HTTP."""

import re
from typing import Any

from msgspec import Struct

from haizen.core.errors import MethodNotAllowed, NotFound
from haizen.core.messages import Request, Result, json_result, plain_error_result
from haizen.protocols.open_inference.common import REST_CODEC
from haizen.protocols.open_inference.front.models import SERVER_METADATA, AddressedModel
from haizen.protocols.open_inference.front.repository import Repository
from haizen.serialization.compression import ENCODINGS
from haizen.server.scheduler.deployment import Deployment
from haizen.server.scheduler.server import Server
from haizen.server.transport.bodies import BodyReader
from haizen.server.transport.calls import HttpCall, Routes
from haizen.server.transport.routing import Route

_MODEL = re.compile(r"(?P<name>[^/]+)(/versions/(?P<version>[^/]+))?(/(?P<action>infer|ready|config))?")


class _RepositoryCall(Struct):
    ready: bool = False
    parameters: dict[str, Any] | None = None


class Rest:
    def __init__(self, server: Server, repository: Repository) -> None:
        self._server, self._repository = server, repository
        self._route = Routes(BodyReader(server.limits), plain_error_result)

    def routes(self) -> list[Route]:
        route = self._route
        return [
            route("GET", "/v2", self._metadata),
            route("GET", "/v2/health/live", self._live, "nothing"),
            route("GET", "/v2/health/ready", self._ready, "nothing"),
            route("*", "/v2/models/{rest:path}", self._model),
            route("POST", "/v2/repository/index", self._index, "manage"),
            route("POST", "/v2/repository/models/{name}/load", self._load, "manage"),
            route("POST", "/v2/repository/models/{name}/unload", self._unload, "manage"),
        ]

    def last_route(self) -> Route:
        """Returns a catch-all with the protocol's form of error. Add it after every other /v2 route."""
        return self._route("*", "/v2/{rest:path}", self._unknown)

    async def _unknown(self, call: HttpCall) -> Result:
        raise NotFound(f"there is no route {call.path[:200]!r}; GET /v2 lists this server's extensions")

    async def _metadata(self, call: HttpCall) -> Result:
        return json_result(SERVER_METADATA)

    async def _live(self, call: HttpCall) -> Result:
        return json_result({"live": True})

    async def _ready(self, call: HttpCall) -> Result:
        is_ready = self._server.is_ready()
        return json_result({"live": is_ready, "ready": is_ready}, 200 if is_ready else 503)

    async def _model(self, call: HttpCall) -> Result:
        if not (found := _MODEL.fullmatch(call.parts["rest"])):
            return await self._unknown(call)
        action = found["action"]
        if call.method != (method := "POST" if action == "infer" else "GET"):
            raise MethodNotAllowed(f"{call.path[:200]} takes {method}, not {call.method}")
        model = AddressedModel(self._server, found["name"], found["version"] or "")

        def request(body: bytes, deployment: Deployment) -> Request:
            return Request(body, call.headers, model.target(deployment), REST_CODEC)

        if action == "infer":
            return await call.ask(model.endpoint, model.choose, request, ENCODINGS)
        if action == "ready":
            is_ready = model.deployment().can_answer
            return json_result({"name": found["name"], "ready": is_ready}, 200 if is_ready else 503)
        return json_result(model.config() if action else model.metadata())

    async def _index(self, call: HttpCall) -> Result:
        return json_result(self._repository.index((await call.json(_RepositoryCall)).ready))

    async def _load(self, call: HttpCall) -> Result:
        await self._repository.load(call.parts["name"], (await call.json(_RepositoryCall)).parameters or {})
        return json_result({})

    async def _unload(self, call: HttpCall) -> Result:
        await call.json(_RepositoryCall)
        await self._repository.unload(call.parts["name"])
        return json_result({})
