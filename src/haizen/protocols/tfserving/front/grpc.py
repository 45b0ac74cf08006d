"""TensorFlow Serving's gRPC services."""

import functools
from collections.abc import Awaitable, Callable
from typing import Any

from google.protobuf import json_format

from haizen.core.errors import BadInput, Forbidden
from haizen.core.messages import Request, Target
from haizen.protocols.protos import serving
from haizen.protocols.tfserving.common import GRPC_CODEC, METHOD_PREFIX
from haizen.protocols.tfserving.front.lookup import ModelSpec, signature_defs
from haizen.serialization.protobuf import parsed
from haizen.server.scheduler.server import Server
from haizen.server.transport.grpc.calls import ask, headers_of, service

SERVICES = ("tensorflow.serving.PredictionService", "tensorflow.serving.ModelService")

MANAGING_METHODS = (f"/{SERVICES[1]}/HandleReloadConfigRequest",)

Reload = Callable[[Any], Awaitable[None]]  # It takes a ModelServerConfig.


class Services:
    def __init__(self, server: Server, reload: Reload | None = None) -> None:
        self._server, self._reload = server, reload

    def handlers(self) -> list[Any]:
        asking = {m.title(): functools.partial(self._ask, m) for m in ("predict", "classify", "regress")}
        return [
            service(
                SERVICES[0], {**asking, "MultiInference": self._several, "GetModelMetadata": self._metadata}
            ),
            service(
                SERVICES[1], {"GetModelStatus": self._status, "HandleReloadConfigRequest": self._reconfigure}
            ),
        ]

    def _spec(self, body: bytes) -> ModelSpec:
        """Reads a request's model_spec. Parsing it as the smallest message leaves its tensors unparsed."""
        given = parsed(serving.GetModelStatusRequest, body).model_spec
        version = given.version.value if given.HasField("version") else None
        return ModelSpec(self._server, given.name, version, given.version_label or None)

    async def _ask(self, method: str, body: bytes, context: Any) -> bytes:
        spec = self._spec(body)
        deployment = spec.choose(headers := headers_of(context))
        target = Target(spec.name, deployment.number, method, deployment.limits.body_bytes)
        request = Request(body, headers, target.packed(), GRPC_CODEC)
        return (await ask(spec.endpoint(), deployment, request, context)).body

    async def _several(self, body: bytes, context: Any) -> Any:
        message, response = parsed(serving.MultiInferenceRequest, body), serving.MultiInferenceResponse()
        if len({task.model_spec.name for task in message.tasks}) != 1:
            raise BadInput("the tasks must be one or more, and name one model")
        if len({task.model_spec.signature_name for task in message.tasks}) != len(message.tasks):
            raise BadInput("Duplicate evaluation of a signature")
        for task in message.tasks:
            method = task.method_name.removeprefix(METHOD_PREFIX)
            if method not in ("classify", "regress"):
                raise BadInput(
                    f"a task's method_name must be {METHOD_PREFIX}classify or regress; got {method[:80]!r}"
                )
            if response.results:  # Every task goes to the version that answered the first.
                task.model_spec.version.CopyFrom(response.results[0].model_spec.version)
            request = serving.ClassificationRequest(model_spec=task.model_spec, input=message.input)
            kind = "Classification" if method == "classify" else "Regression"
            answered = await self._ask(method, request.SerializeToString(), context)
            answer = getattr(serving, f"{kind}Response").FromString(answered)
            response.results.add(model_spec=answer.model_spec, **{f"{kind.lower()}_result": answer.result})
        return response

    async def _metadata(self, body: bytes, context: Any) -> Any:
        fields = parsed(serving.GetModelMetadataRequest, body).metadata_field
        if set(fields) != {"signature_def"}:
            raise BadInput(
                f"metadata_field must be signature_def; got {[field[:40] for field in fields[:5]]}"
            )
        spec = self._spec(body)
        deployment = spec.deployment()
        response = serving.GetModelMetadataResponse(model_spec={"name": spec.name})
        response.model_spec.version.value = deployment.number
        signatures = json_format.ParseDict(signature_defs(deployment.described()), serving.SignatureDefMap())
        response.metadata["signature_def"].Pack(signatures)
        return response

    async def _status(self, body: bytes, context: Any) -> Any:
        status = {"model_version_status": self._spec(body).status()}
        return json_format.ParseDict(status, serving.GetModelStatusResponse())

    async def _reconfigure(self, body: bytes, context: Any) -> Any:
        if not self._reload:
            raise Forbidden("this port's models are fixed")
        await self._reload(parsed(serving.ReloadConfigRequest, body).config)
        return serving.ReloadConfigResponse(status={})
