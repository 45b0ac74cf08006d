"""/v1/models: TensorFlow Serving's REST API and KServe v1."""

import re

from haizen.core.errors import BadInput
from haizen.core.messages import Request, Result, Target, json_result, plain_error_result
from haizen.protocols.cohere.front.models import shared_with_cohere
from haizen.protocols.openai.front.models import model_entry, model_list, shared_with_openai
from haizen.protocols.tfserving.common import REST_CODEC
from haizen.protocols.tfserving.front.lookup import ModelSpec, signature_defs
from haizen.serialization.compression import ENCODINGS
from haizen.server.scheduler.deployment import Deployment
from haizen.server.scheduler.server import Server
from haizen.server.transport.bodies import BodyReader
from haizen.server.transport.calls import HttpCall, Routes
from haizen.server.transport.routing import Route

_PATH = re.compile(
    r"(?P<name>[^/:]+)(/versions/(?P<version>[0-9]{1,18})|/labels/(?P<label>[^/:]+))?"
    r"(:(?P<method>predict|classify|regress|explain)|(?P<metadata>/metadata))?"
)


def rest_routes(server: Server) -> list[Route]:
    async def list_models(call: HttpCall) -> Result:
        if call.method != "GET":
            raise _malformed(call)
        return json_result(model_list(server))

    async def answer(call: HttpCall) -> Result:
        found = _PATH.fullmatch(call.parts["rest"])
        if not found or call.method != ("POST" if found["method"] else "GET"):
            raise _malformed(call)
        spec = ModelSpec(
            server, found["name"], int(found["version"]) if found["version"] else None, found["label"]
        )
        if found["method"]:
            return await _predict(call, spec, found["method"])
        return json_result(_metadata(spec) if found["metadata"] else _status(spec))

    route = Routes(BodyReader(server.limits), plain_error_result)
    routes = [route("*", "/v1/models", list_models), route("*", "/v1/models/{rest:path}", answer)]
    return [shared_with_cohere(shared_with_openai(each, server), server) for each in routes]


def _malformed(call: HttpCall) -> BadInput:
    return BadInput(
        f"Malformed request: {call.method} {call.path[:200]}; expected GET /v1/models/NAME[/metadata] or "
        "POST /v1/models/NAME[/versions/N]:predict"
    )


async def _predict(call: HttpCall, spec: ModelSpec, method: str) -> Result:
    def request(body: bytes, deployment: Deployment) -> Request:
        headers = [pair for pair in call.headers if pair[0] != b"explain"]
        if method == "explain":
            if not deployment.described().can_explain:
                raise BadInput(f"{spec.name} has no explainer; only a TorchServe handler can explain")
            headers.append((b"explain", b"True"))
        target = Target(spec.name, deployment.number, method, deployment.limits.body_bytes)
        return Request(body, headers, target.packed(), REST_CODEC)

    return await call.ask(spec.endpoint(), spec.choose, request, ENCODINGS)


def _status(spec: ModelSpec) -> dict[str, object]:
    """Returns TensorFlow Serving's status, plus the keys of KServe and OpenAI, which have the same path."""
    status = spec.status()
    is_ready = any(each["state"] == "AVAILABLE" for each in status)
    answer: dict[str, object] = {"model_version_status": status, "name": spec.name, "ready": is_ready}
    return answer if spec.version is not None or spec.label else answer | model_entry(spec.name)


def _metadata(spec: ModelSpec) -> dict[str, object]:
    deployment = spec.deployment()
    return {
        "model_spec": {"name": spec.name, "signature_name": "", "version": str(deployment.number)},
        "metadata": {"signature_def": signature_defs(deployment.described())},
    }
