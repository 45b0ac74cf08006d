"""The inference API over HTTP."""

import functools
from collections.abc import Callable
from dataclasses import replace

from haizen.core.messages import JSON_TYPE, Headers, Request, Result
from haizen.platforms.torchserve.errors import Refusal, error_reply, reply
from haizen.platforms.torchserve.front.api_description import (
    describe_inference,
    description_route,
    root_route,
)
from haizen.platforms.torchserve.front.gate import (
    Answer,
    Gate,
    Visit,
    no_such_route,
)
from haizen.platforms.torchserve.front.lookup import find_deployment
from haizen.platforms.torchserve.front.predictions import Predictions
from haizen.platforms.torchserve.messages import CODEC, REQUEST_ID
from haizen.server.scheduler.deployment import Deployment
from haizen.server.scheduler.server import Server
from haizen.server.transport.bodies import BodyReader, result_of
from haizen.server.transport.routing import Route

_EXPLAIN = {True: (b"explain", b"True"), False: (b"explain", b"False")}
_THE_SERVERS_TO_SET = (b"explain", b"url_path")


def routes_beside_others(server: Server) -> list[Route]:
    """Returns TorchServe's inference routes for `haizen serve`, where any model answers on them."""

    inference = Inference(Predictions(server, None), server.is_ready, lambda: None)
    gate = Gate(BodyReader(server.limits))
    routes = [gate.route(path, None, answer) for path, answer in inference.own_paths().items()]
    return [
        replace(each, need="nothing" if each.path == "/ping" else "predict", form_of=error_reply)
        for each in routes
    ]


def health(is_healthy: bool) -> Result:
    return reply({"status": "Healthy"}) if is_healthy else reply({"status": "Unhealthy"}, 500)


class Inference:
    def __init__(
        self,
        predictions: Predictions,
        is_healthy: Callable[[], bool],
        sole_model: Callable[[], str | None],
        find_workflow: Callable[[str], Deployment] | None = None,
    ) -> None:
        """Without `find_workflow`, a workflow is an endpoint like any other."""
        self._find_workflow = find_workflow
        self._predictions, self._is_healthy, self._sole_model = predictions, is_healthy, sole_model

    def own_paths(self) -> dict[str, Answer]:
        """The paths that no other platform claims. This /ping satisfies SageMaker's contract too."""
        paths: dict[str, Answer] = {
            "/ping": self._ping,
            "/api-description": description_route(describe_inference()),
            "/wfpredict/{name}": self._workflow,
        }
        for route, explains in (("predictions", False), ("explanations", True)):
            for tail in ("{name}", "{name}/{version}", "{name}/{version}/{rest:path}"):
                paths[f"/{route}/{tail}"] = functools.partial(self._predict, explains)
        return paths | dict.fromkeys(("/{name}/predict", "/{name}/{version}/predict"), self._invoke)

    def shared_paths(self) -> dict[str, Answer]:
        return {
            "/": root_route(describe_inference()),
            "/invocations": self._invoke,
            "/models/{name}/invoke": self._invoke,
            "/v1/models/{name}:predict": functools.partial(self._kserve, False),
            "/v1/models/{name}:explain": functools.partial(self._kserve, True),
            "/v2/models/{name}/infer": functools.partial(self._kserve, False),
            "/v2/models/{name}/explain": functools.partial(self._kserve, True),
        }

    async def _ping(self, visit: Visit) -> Result:
        return health(self._is_healthy())

    async def _workflow(self, visit: Visit) -> Result:
        if not self._find_workflow:
            return await self._answer(visit, visit.part("name"), [], b"")
        deployment = self._find_workflow(visit.part("name"))
        queued = deployment.submit(_request(visit, [], b""), deployment.limits.timeout)
        result = await result_of(queued, deployment, visit.exchange)
        # TorchServe labels every workflow's reply as JSON.
        return result if result.has_failed else result._replace(headers=[*result.headers, JSON_TYPE])

    async def _predict(self, explains: bool, visit: Visit) -> Result:
        added = [_EXPLAIN[explains], (b"url_path", visit.part("rest").encode())]
        return await self._answer(visit, visit.part("name"), added, b"")

    async def _kserve(self, explains: bool, visit: Visit) -> Result:
        return await self._answer(visit, visit.part("name"), [_EXPLAIN[explains]], b"")

    async def _invoke(self, visit: Visit) -> Result:
        name = visit.part("name") or dict(visit.query()).get("model_name") or self._sole_model()
        if not name:
            raise Refusal(400, "BadRequest", "Parameter model_name is required.")
        return await self._answer(visit, name, [], visit.exchange.query)

    async def _answer(self, visit: Visit, name: str, added: Headers, query: bytes) -> Result:
        exchange, version, server = visit.exchange, visit.part("version"), self._predictions.server
        if visit.method == "OPTIONS":
            find_deployment(server, name, version)
            return reply(describe_inference(name))
        deployment = find_deployment(server, name, version, exchange.headers)
        description = deployment.description
        if description and description.signatures[0].takes != "request":
            if _EXPLAIN[True] in added:
                raise no_such_route()  # Only a handler can explain.
            query = exchange.query
        visit.endpoint = server.endpoints[name]
        wait = functools.partial(result_of, exchange=exchange)
        return await self._predictions.answer(deployment, version, _request(visit, added, query), wait)


def _request(visit: Visit, added: Headers, query: bytes) -> Request:
    sent = zip(visit.exchange.names, visit.exchange.headers, strict=True)
    headers = [
        (as_sent, value) for as_sent, (key, value) in sent if not added or key not in _THE_SERVERS_TO_SET
    ]
    return Request(visit.body, [*headers, *added, (REQUEST_ID, visit.request_id)], query, CODEC)
