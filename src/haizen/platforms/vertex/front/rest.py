"""Vertex AI's REST API."""

import json
from collections.abc import Awaitable, Callable
from urllib.parse import quote

import msgspec
import pybase64

from haizen.core.errors import ModelError
from haizen.core.messages import Headers, Request, Result, Target, header, json_result
from haizen.platforms.vertex.common import REST_CODEC, google_error
from haizen.platforms.vertex.front.batch_jobs import BatchJobs
from haizen.platforms.vertex.front.endpoints import Endpoints, answered_by
from haizen.platforms.vertex.front.models import Models
from haizen.platforms.vertex.front.resources import (
    PARENT,
    FailedPrecondition,
    Json,
    Operations,
    parent_of,
)
from haizen.server.control.control import Control
from haizen.server.scheduler.deployment import Deployment
from haizen.server.scheduler.endpoint import Endpoint
from haizen.server.transport.bodies import BodyReader
from haizen.server.transport.calls import Answer, HttpCall, Routes
from haizen.server.transport.routing import Route

_RAW_HEADERS = {
    "deployedModelId": b"deployed-model-id",
    "model": b"model",
    "modelVersionId": b"model-version-id",
}


class _HttpBody(msgspec.Struct, rename="camel"):
    content_type: str = ""
    data: bytes = b""


class _Wrapped(msgspec.Struct, rename="camel"):
    http_body: _HttpBody


def endpoint_named(control: Control, name: str) -> Endpoint:
    control.server.check_scope(name)
    if name in control.records.current and name not in control.server.endpoints:
        raise FailedPrecondition(f"the endpoint {name} has no deployed model that takes traffic")
    return control.server.endpoint(name)


def raw_request(data: bytes, content_type: str, headers: Headers) -> Request:
    others = [pair for pair in headers if pair[0] not in (b"content-type", b"content-length")]
    return Request(data, [(b"content-type", quote(content_type, safe=' /;=+"').encode()), *others])


def refusal_in(result: Result) -> ModelError:
    """Wraps a model's error reply, since Google's clients show only errors in Google's form."""
    error = ModelError(
        f"the model answered {result.status}: {result.body[:1000].decode(errors='replace').strip()}"
    )
    error.status = result.status
    return error


def vertex_routes(control: Control) -> list[Route]:
    operations, models = Operations(control), Models(control)
    endpoints, jobs, predictions = (
        Endpoints(control, models, operations),
        BatchJobs(control, models),
        _Predictions(control),
    )
    route = Routes(BodyReader(control.server.limits), google_error, "manage")
    table: list[tuple[str, str, Callable[[HttpCall], Awaitable[Json]]]] = [
        ("POST", "endpoints/{id}:deployModel", endpoints.deploy),
        ("POST", "endpoints/{id}:undeployModel", endpoints.undeploy),
        ("PATCH", "endpoints/{id}", endpoints.update),
        ("DELETE", "endpoints/{id}", endpoints.delete),
        ("POST", "endpoints", endpoints.create),
        ("GET", "endpoints", endpoints.list),
        ("POST", "models:upload", models.upload),
        ("GET", "models", models.list),
        ("GET", "models/{id}", control.looking_up(models.get)),
        ("DELETE", "models/{id}", models.delete),
        ("POST", "batchPredictionJobs", jobs.create),
        ("GET", "batchPredictionJobs", jobs.list),
        ("POST", "batchPredictionJobs/{id}:cancel", jobs.cancel),
        ("GET", "batchPredictionJobs/{id}", control.looking_up(jobs.get)),
        ("DELETE", "batchPredictionJobs/{id}", jobs.delete),
    ]
    polled = f"{PARENT.removeprefix('/v1')}/endpoints/{{endpoint}}/operations/{{id}}"
    return [
        route("POST", f"{PARENT}/endpoints/{{id}}:predict", predictions.predict, "predict"),
        route("POST", f"{PARENT}/endpoints/{{id}}:rawPredict", predictions.raw_predict, "predict"),
        *(route(method, f"{PARENT}/{path}", _as_json(answer)) for method, path, answer in table),
        # The high-level client reads an endpoint before it predicts.
        route("GET", f"{PARENT}/endpoints/{{id}}", _as_json(control.looking_up(endpoints.get)), "predict"),
        *(
            route("GET", f"/{prefix}{polled}", _as_json(control.looking_up(operations.get)))
            for prefix in ("v1", "ui")
        ),
    ]


def _as_json(answer: Callable[[HttpCall], Awaitable[Json]]) -> Answer:
    async def reply(call: HttpCall) -> Result:
        return json_result(await answer(call))

    return reply


class _Predictions:
    def __init__(self, control: Control) -> None:
        self._control = control

    async def _ask(
        self, call: HttpCall, request: Callable[[bytes, Deployment], Request]
    ) -> tuple[Result, Json]:
        endpoint, number = endpoint_named(self._control, call.parts["id"]), 0

        def noting_the_version(body: bytes, deployment: Deployment) -> Request:
            nonlocal number
            number = deployment.number
            return request(body, deployment)

        result = await call.ask(endpoint, endpoint.choose, noting_the_version)
        return result, answered_by(self._control.records, parent_of(call), endpoint.name, number)

    async def predict(self, call: HttpCall) -> Result:
        def request(body: bytes, deployment: Deployment) -> Request:
            target = Target(deployment.name, deployment.number, "predict", deployment.limits.body_bytes)
            return Request(body, call.headers, target.packed(), REST_CODEC)

        result, model = await self._ask(call, request)
        if result.has_failed:
            return result
        return result._replace(body=json.dumps(model).encode()[:-1] + b", " + result.body[1:])

    async def raw_predict(self, call: HttpCall) -> Result:
        """Answers rawPredict. Only the generated client sends $alt, and it wraps both bodies in JSON."""
        wrapped = (await call.json(_Wrapped)).http_body if "$alt" in call.parameters else None

        def request(body: bytes, deployment: Deployment) -> Request:
            if wrapped:
                return raw_request(wrapped.data, wrapped.content_type, call.headers)
            return Request(body, call.headers, call.query)

        result, model = await self._ask(call, request)
        named = [(b"x-vertex-ai-" + name, quote(model[key]).encode()) for key, name in _RAW_HEADERS.items()]
        named.append((b"x-vertex-ai-endpoint-id", quote(call.parts["id"]).encode()))
        if not wrapped:
            return result._replace(headers=result.headers + named)
        if (result := await result.whole()).status >= 400:
            raise refusal_in(result)
        kind = header(result.headers, b"content-type").decode("latin-1")
        reply = json_result({"contentType": kind, "data": pybase64.b64encode_as_string(result.body)})
        own = [pair for pair in result.headers if pair[0].startswith(b"x-haizen-")]
        return reply._replace(headers=reply.headers + own + named)
