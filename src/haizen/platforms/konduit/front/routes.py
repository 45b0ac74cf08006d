"""Konduit's routes of 2019. They name no model, so they reach the only Konduit model or the only model."""

import functools
import json
from typing import Any

from haizen.core.errors import NotReady
from haizen.core.messages import JSON_TYPE, Request, Result
from haizen.core.predictor import Description
from haizen.platforms.konduit import common
from haizen.server.scheduler.endpoint import Endpoint
from haizen.server.scheduler.server import Server
from haizen.server.transport.bodies import BodyReader
from haizen.server.transport.calls import HttpCall, Routes
from haizen.server.transport.routing import Route


def konduit_routes(server: Server) -> list[Route]:
    route = Routes(BodyReader(server.limits), common.error_reply)

    async def healthcheck(call: HttpCall) -> Result:
        if not server.is_ready():
            raise NotReady("a model is not ready")
        return Result(204, [], b"")

    async def config(indent: int | None, call: HttpCall) -> Result:
        told = _config_of(_endpoint(server).deployment.described())
        return Result(200, [JSON_TYPE], json.dumps(told, indent=indent).encode() + b"\n")

    async def predict(path: str, call: HttpCall) -> Result:
        endpoint = _endpoint(server)
        return await call.ask(
            endpoint,
            endpoint.choose,
            lambda body, _: Request(body, call.headers, path.encode(), common.CODEC),
        )

    paths = [
        f"{x}/{y}" for x in (*common.PREDICTION_TYPES, *common.OUTPUT_FORMATS) for y in common.INPUT_FORMATS
    ]
    return [
        route("GET", "/healthcheck", healthcheck, "nothing"),
        route("GET", "/config", functools.partial(config, None)),
        route("GET", "/config/pretty", functools.partial(config, 2)),
        *(route("POST", f"/{path}", functools.partial(predict, path)) for path in paths),
    ]


def _endpoint(server: Server) -> Endpoint:
    own = [
        each
        for each in server.visible().values()
        if (description := each.deployment.description) and common.CONFIG_KEY in description.schemas
    ]
    return own[0] if len(own) == 1 else server.endpoint(None)


def _config_of(description: Description) -> Any:
    if common.CONFIG_KEY in description.schemas:
        return description.schemas[common.CONFIG_KEY]
    signature = description.signatures[0]
    step = {
        "@type": "ModelStep",
        "inputNames": [spec.name for spec in signature.inputs] or [common.DEFAULT],
        "outputNames": [spec.name for spec in signature.outputs] or [common.DEFAULT],
    }
    if len(step["inputNames"]) == 1 and step["inputNames"] != [common.DEFAULT]:
        # The client gives this name to a bare array.
        step["inputNames"] = [*step["inputNames"], common.DEFAULT]
    return {"steps": [step], "servingConfig": {"outputDataFormat": common.usual_format(description).upper()}}
