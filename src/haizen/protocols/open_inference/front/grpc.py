"""The Open Inference Protocol over gRPC."""

from collections.abc import AsyncIterator
from typing import Any

from haizen.core.errors import HaizenError, NotFound
from haizen.core.messages import Request, Result
from haizen.protocols.open_inference.common import GRPC_CODEC, GRPC_STREAM
from haizen.protocols.open_inference.front.models import SERVER_METADATA, AddressedModel
from haizen.protocols.open_inference.front.repository import Repository
from haizen.protocols.protos import inference
from haizen.serialization.protobuf import parsed, plain_parameters
from haizen.server.scheduler.server import Server
from haizen.server.transport.grpc.calls import Failed, ask, headers_of, service

SERVICE = "inference.GRPCInferenceService"
OPEN_METHODS = (f"/{SERVICE}/ServerLive", f"/{SERVICE}/ServerReady")
MANAGING_METHODS = tuple(f"/{SERVICE}/Repository{each}" for each in ("Index", "ModelLoad", "ModelUnload"))


class Service:
    def __init__(self, server: Server, repository: Repository) -> None:
        self._server, self._repository = server, repository

    def handler(self) -> Any:
        unary = {
            "ServerLive": self._live,
            "ServerReady": self._ready,
            "ServerMetadata": self._server_metadata,
            "ModelReady": self._model_ready,
            "ModelMetadata": self._metadata,
            "ModelConfig": self._config,
            "ModelInfer": self._infer,
            "RepositoryIndex": self._index,
            "RepositoryModelLoad": self._load,
            "RepositoryModelUnload": self._unload,
        }
        return service(SERVICE, unary, {"ModelStreamInfer": self._stream})

    def _model(self, body: bytes) -> AddressedModel:
        """Finds the model that a request names. Every such request starts with the name and the version, so
        parsing it as the smallest message leaves its tensors unparsed.
        """
        head = parsed(inference.ModelReadyRequest, body)
        return AddressedModel(self._server, head.name, head.version)

    async def _live(self, body: bytes, context: Any) -> Any:
        return inference.ServerLiveResponse(live=True)

    async def _ready(self, body: bytes, context: Any) -> Any:
        return inference.ServerReadyResponse(ready=self._server.is_ready())

    async def _server_metadata(self, body: bytes, context: Any) -> Any:
        return inference.ServerMetadataResponse(**SERVER_METADATA)

    async def _model_ready(self, body: bytes, context: Any) -> Any:
        try:
            return inference.ModelReadyResponse(ready=self._model(body).deployment().can_answer)
        except NotFound:
            return inference.ModelReadyResponse(ready=False)

    async def _metadata(self, body: bytes, context: Any) -> Any:
        return inference.ModelMetadataResponse(**self._model(body).metadata())

    async def _config(self, body: bytes, context: Any) -> Any:
        return inference.ModelConfigResponse(config=self._model(body).config())

    async def _ask(self, body: bytes, context: Any, method: str = "") -> Result:
        model = self._model(body)
        deployment = model.choose(headers := headers_of(context))
        request = Request(body, headers, model.target(deployment, method), GRPC_CODEC)
        return await ask(model.endpoint, deployment, request, context)

    async def _infer(self, body: bytes, context: Any) -> bytes:
        return (await self._ask(body, context)).body

    async def _stream(self, bodies: AsyncIterator[bytes], context: Any) -> AsyncIterator[Any]:
        """Answers in order, with a response for each streamed piece. An error fails only its own request."""
        async for body in bodies:
            result = None
            try:
                result = await self._ask(body, context, GRPC_STREAM)
                if result.body:
                    yield result.body
                if result.rest:
                    async for piece in result.rest:
                        yield piece
                    if failure := result.rest.failure:
                        raise Failed(failure) if isinstance(failure, Result) else failure
            except HaizenError as error:
                yield inference.ModelStreamInferResponse(
                    error_message=str(error), infer_response=_with_its_id(body)
                )
            finally:
                if result and result.rest:
                    result.rest.close()

    async def _index(self, body: bytes, context: Any) -> Any:
        request = parsed(inference.RepositoryIndexRequest, body)
        return inference.RepositoryIndexResponse(models=self._repository.index(request.ready))

    async def _load(self, body: bytes, context: Any) -> Any:
        request = parsed(inference.RepositoryModelLoadRequest, body)
        given = plain_parameters(request.parameters)
        await self._repository.load(request.model_name, given)
        return inference.RepositoryModelLoadResponse()

    async def _unload(self, body: bytes, context: Any) -> Any:
        request = parsed(inference.RepositoryModelUnloadRequest, body)
        await self._repository.unload(request.model_name)
        return inference.RepositoryModelUnloadResponse()


def _with_its_id(body: bytes) -> Any:
    try:
        return inference.ModelInferResponse(id=parsed(inference.ModelInferRequest, body).id)
    except HaizenError:
        return None
