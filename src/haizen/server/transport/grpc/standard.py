"""gRPC's standard services: health and reflection."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from typing import Any

import grpc
from google.protobuf import descriptor_pool
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from haizen.core.errors import Forbidden, NotFound
from haizen.server.scheduler.server import Server

_HEALTH = "grpc.health.v1.Health"
_REFLECTION = "grpc.reflection.{}.ServerReflection"
OPEN_METHODS = (f"/{_HEALTH}/Check", f"/{_HEALTH}/Watch")
_WATCH_SECONDS = 0.2
_Response = health_pb2.HealthCheckResponse


class Health:
    """The health service. An empty name or a service's name means the server, and any other a model."""

    def __init__(self, server: Server, services: Sequence[str], closing: asyncio.Event) -> None:
        self._server, self._services, self._closing = server, services, closing

    def service(self) -> Any:
        forms = health_pb2.HealthCheckRequest.FromString, _Response.SerializeToString
        handlers = {
            "Check": grpc.unary_unary_rpc_method_handler(self._check, *forms),
            "Watch": grpc.unary_stream_rpc_method_handler(self._watch, *forms),
        }
        return grpc.method_handlers_generic_handler(_HEALTH, handlers)

    def _status(self, name: str) -> Any:
        try:
            is_whole = not name or name in self._services
            is_ready = (
                self._server.is_ready() if is_whole else self._server.endpoint(name).deployment.can_answer
            )
        except (NotFound, Forbidden):
            return _Response.SERVICE_UNKNOWN
        return _Response.SERVING if is_ready and not self._closing.is_set() else _Response.NOT_SERVING

    async def _check(self, request: Any, context: Any) -> Any:
        if (status := self._status(request.service)) == _Response.SERVICE_UNKNOWN:
            await context.abort(
                grpc.StatusCode.NOT_FOUND, f"{request.service[:100]!r} is no service or model"
            )
        return _Response(status=status)

    async def _watch(self, request: Any, context: Any) -> AsyncIterator[Any]:
        sent = None
        while True:
            is_last = self._closing.is_set()  # An open stream would hold up the server's stop.
            if (status := self._status(request.service)) != sent:
                yield _Response(status=(sent := status))
            if is_last:
                return
            await asyncio.sleep(_WATCH_SECONDS)


def reflection_services(services: Sequence[str], pool: descriptor_pool.DescriptorPool) -> list[Any]:
    """Returns reflection under both v1 and v1alpha, which have the same messages."""
    for module in (health_pb2, reflection_pb2):
        pool.AddSerializedFile(module.DESCRIPTOR.serialized_pb)
    servicer = reflection.aio.ReflectionServicer([*services, _HEALTH, _REFLECTION.format("v1alpha")], pool)
    handler = grpc.stream_stream_rpc_method_handler(
        servicer.ServerReflectionInfo,
        reflection_pb2.ServerReflectionRequest.FromString,
        reflection_pb2.ServerReflectionResponse.SerializeToString,
    )
    return [
        grpc.method_handlers_generic_handler(_REFLECTION.format(version), {"ServerReflectionInfo": handler})
        for version in ("v1", "v1alpha")
    ]
