"""Vertex AI's PredictionService over gRPC."""

from typing import Any

from google.protobuf import json_format

from haizen.core.messages import Request, header
from haizen.platforms.vertex.common import GRPC_CODEC
from haizen.platforms.vertex.front.endpoints import answered_by
from haizen.platforms.vertex.front.rest import endpoint_named, raw_request, refusal_in
from haizen.protocols.protos import google_api, vertex
from haizen.serialization.protobuf import parsed
from haizen.server.control.control import Control
from haizen.server.transport.grpc.calls import ask, headers_of, service

SERVICE = "google.cloud.aiplatform.v1.PredictionService"


def vertex_service(control: Control) -> Any:
    async def predict(body: bytes, context: Any) -> bytes:
        parent, _, name = parsed(vertex.Addressed, body).endpoint.rpartition("/endpoints/")
        endpoint, headers = endpoint_named(control, name), headers_of(context)
        deployment = endpoint.choose(headers)
        result = await ask(endpoint, deployment, Request(body, headers, codec=GRPC_CODEC), context)
        model = answered_by(control.records, parent, endpoint.name, deployment.number)
        # Concatenated protobuf messages parse as one message with the fields of both.
        return result.body + bytes(json_format.ParseDict(model, vertex.PredictResponse()).SerializeToString())

    async def raw_predict(body: bytes, context: Any) -> Any:
        given, headers = parsed(vertex.RawPredictRequest, body), headers_of(context)
        endpoint = endpoint_named(control, given.endpoint.rpartition("/endpoints/")[2])
        request = raw_request(given.http_body.data, given.http_body.content_type, headers)
        result = await (await ask(endpoint, endpoint.choose(headers), request, context)).whole()
        if result.status >= 400:
            raise refusal_in(result)
        kind = header(result.headers, b"content-type").decode("latin-1")
        return google_api.HttpBody(content_type=kind, data=result.body)

    return service(SERVICE, {"Predict": predict, "RawPredict": raw_predict})
