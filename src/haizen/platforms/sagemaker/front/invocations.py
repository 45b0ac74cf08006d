"""POST /invocations, whichever route it arrives by."""

from haizen.artifacts.versions import is_version
from haizen.core.errors import BadInput, NotFound
from haizen.core.messages import Headers, Request, Result, Target, header, json_result, plain_error_result
from haizen.platforms.sagemaker.messages import (
    ATTRIBUTES,
    CODEC,
    PARAMETERS_KEY,
    custom_attributes,
    reads_several_records,
)
from haizen.protocols.tfserving.front.lookup import ModelSpec
from haizen.server.scheduler.deployment import Deployment
from haizen.server.scheduler.endpoint import Endpoint
from haizen.server.scheduler.server import Server
from haizen.server.transport.bodies import BodyReader
from haizen.server.transport.calls import HttpCall, Routes
from haizen.server.transport.routing import Route

TARGET_MODEL = b"x-amzn-sagemaker-target-model"
_BATCH_PAYLOAD_MB = 6


class Invocations:
    def __init__(self, server: Server) -> None:
        self.server = server
        self.route = Routes(BodyReader(self.server.limits), plain_error_result)

    def routes(self) -> list[Route]:
        return [
            self.route("POST", "/invocations", self._invoke),
            self.route("GET", "/execution-parameters", self._execution_parameters),
        ]

    def _endpoint(self, call: HttpCall) -> Endpoint:
        named = header(call.headers, TARGET_MODEL).decode("latin-1")
        if not named and len(visible := self.server.visible()) > 1 and self.server.main is None:
            raise NotFound(
                "several models are served, so name one, as in /endpoints/NAME/invocations: "
                f"{', '.join(visible)}"
            )
        return self.server.endpoint(named or None)

    async def _invoke(self, call: HttpCall) -> Result:
        return await self.answer(call, self._endpoint(call), call.headers)

    async def answer(
        self, call: HttpCall, endpoint: Endpoint, headers: Headers, variant: str | None = None
    ) -> Result:
        """Answers an invocation. The tfs- attributes choose the model and method, unless it has a handler."""
        method, spec = "predict", ModelSpec(self.server, endpoint.name)
        if endpoint.deployment.described().signatures[0].takes != "request":
            given = custom_attributes(header(headers, ATTRIBUTES).decode("latin-1"))
            spec = self._spec(endpoint, given.get("tfs-model-name"), given.get("tfs-model-version"))
            method, endpoint = given.get("tfs-method", method), spec.endpoint()
            if method not in ("predict", "classify", "regress"):
                raise BadInput(f"tfs-method must be predict, classify or regress; got {method[:40]!r}")
        if variant:  # An alias is looked up for each request, since an update moves it to a new version.
            named = (None, variant) if variant in endpoint.labels else (int(variant), None)
            spec = ModelSpec(self.server, endpoint.name, *named)

        def request(body: bytes, deployment: Deployment) -> Request:
            target = Target(endpoint.name, deployment.number, method, deployment.limits.body_bytes)
            return Request(body, headers, target.packed(), CODEC)

        return await call.ask(endpoint, spec.choose, request)

    def _spec(self, endpoint: Endpoint, model: str | None, version: str | None) -> ModelSpec:
        models = {endpoint.name: endpoint.name} | dict(self.server.archive_models.get(endpoint.name, {}))
        if model and model not in models:
            raise NotFound(
                f"Servable not found for request: Latest({model[:100]}); there is: {', '.join(models)}"
            )
        if version and not is_version(version):
            raise BadInput(f"tfs-model-version must be a whole number; got {version[:40]!r}")
        return ModelSpec(self.server, models[model or endpoint.name], int(version) if version else None)

    async def _execution_parameters(self, call: HttpCall) -> Result:
        deployment = self._endpoint(call).deployment
        description = deployment.described()
        lanes = sum(replica.free_lanes + len(replica.running()) for replica in deployment.pool.ready)
        joins = reads_several_records(description.signatures[0])
        ours = {
            "MaxConcurrentTransforms": max(min(lanes, 100 // _BATCH_PAYLOAD_MB), 1),
            "BatchStrategy": "MULTI_RECORD" if joins else "SINGLE_RECORD",
            "MaxPayloadInMB": max(min(_BATCH_PAYLOAD_MB, deployment.limits.body_bytes >> 20), 1),
        }
        return json_result(description.schemas.get(PARAMETERS_KEY, ours))
