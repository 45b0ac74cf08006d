"""The inference and management APIs over gRPC."""

import contextlib
import functools
import json
import marshal
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import grpc

from haizen.core.errors import HaizenError
from haizen.core.messages import Request, Result, header
from haizen.platforms.torchserve.errors import Refusal, as_refusal, pretty
from haizen.platforms.torchserve.front.grpc_messages import MESSAGES
from haizen.platforms.torchserve.front.inference import health
from haizen.platforms.torchserve.front.lookup import find_deployment
from haizen.platforms.torchserve.front.management import Management, RegisterCall
from haizen.platforms.torchserve.front.predictions import Predictions, in_its_own_words
from haizen.platforms.torchserve.front.settings import MAX_WORKERS
from haizen.platforms.torchserve.front.tokens import Kind, Tokens
from haizen.platforms.torchserve.messages import CODEC, NAMED_INPUTS, RAISED_STATUS, REQUEST_ID, SEQUENCE_ID
from haizen.serialization.forms import once_each
from haizen.server.telemetry.request_trace import Captured, current_request_trace
from haizen.server.transport.grpc.calls import recorded, result_unless_cancelled

_Code = grpc.StatusCode
_BY_STATUS = {
    400: _Code.INVALID_ARGUMENT,
    401: _Code.UNAUTHENTICATED,
    403: _Code.PERMISSION_DENIED,
    404: _Code.NOT_FOUND,
    409: _Code.ABORTED,
    413: _Code.RESOURCE_EXHAUSTED,
    416: _Code.OUT_OF_RANGE,
    429: _Code.RESOURCE_EXHAUSTED,
    499: _Code.CANCELLED,
    501: _Code.UNIMPLEMENTED,
    503: _Code.UNAVAILABLE,
    504: _Code.DEADLINE_EXCEEDED,
}
_BY_KIND = {
    "InvalidKey": _Code.PERMISSION_DENIED,
    "ConflictStatus": _Code.UNKNOWN,
    "InvalidModelVersion": _Code.UNKNOWN,
}
_MAX_DETAILS = 2000  # Clients refuse larger metadata.


@contextlib.asynccontextmanager
async def _guarded(context: Any, tokens: Tokens | None, key: Kind) -> AsyncIterator[None]:
    """Checks the key, and turns an error into the call's status."""
    try:
        if tokens:
            tokens.check(key, dict(context.invocation_metadata()).get("authorization", "").encode())
        yield
    except HaizenError as error:
        await context.abort(*_status_of(error))


def _status_of(error: HaizenError) -> tuple[grpc.StatusCode, str]:
    refusal = as_refusal(error)
    otherwise = _Code.FAILED_PRECONDITION if refusal.status < 500 else _Code.INTERNAL
    code = _BY_KIND.get(refusal.kind) or _BY_STATUS.get(refusal.status, otherwise)
    return code, "\n".join(filter(None, (refusal.message, refusal.cause)))[:_MAX_DETAILS]


def _method(kind: Callable[..., Any], answer: Callable[..., Any], request: str) -> Any:
    return kind(answer, MESSAGES[request].FromString, lambda message: message.SerializeToString())


class GrpcInference:
    def __init__(
        self, predictions: Predictions, is_healthy: Callable[[], bool], tokens: Tokens | None
    ) -> None:
        self._predictions, self._is_healthy, self._tokens = predictions, is_healthy, tokens

    def service(self) -> Any:
        asked = "PredictionsRequest"
        methods = {
            "Ping": _method(grpc.unary_unary_rpc_method_handler, self._ping, "Empty"),
            "Predictions": _method(grpc.unary_unary_rpc_method_handler, self._predict, asked),
            "StreamPredictions": _method(grpc.unary_stream_rpc_method_handler, self._stream, asked),
            "StreamPredictions2": _method(grpc.stream_stream_rpc_method_handler, self._converse, asked),
        }
        return grpc.method_handlers_generic_handler(
            "org.pytorch.serve.grpc.inference.InferenceAPIsService", methods
        )

    async def _ping(self, request: Any, context: Any) -> Any:
        async with _guarded(context, self._tokens, "inference"):
            return MESSAGES["Health"](health=health(self._is_healthy()).body.decode().rstrip())

    async def _predict(self, request: Any, context: Any) -> Any:
        async with _guarded(context, self._tokens, "inference"):
            pieces: list[bytes] = []

            async def keep(response: Any) -> None:
                pieces.append(response.prediction)

            await self._answer(request, keep)
            return MESSAGES["PredictionResponse"](prediction=b"".join(pieces))

    async def _stream(self, request: Any, context: Any) -> None:
        async with _guarded(context, self._tokens, "inference"):
            await self._answer(request, context.write)

    async def _converse(self, requests: AsyncIterator[Any], context: Any) -> None:
        """Each request is answered before the next is read, and a failure leaves the stream open."""
        async with _guarded(context, self._tokens, "inference"):
            async for request in requests:
                try:
                    await self._answer(request, context.write)
                except HaizenError as error:
                    code, details = _status_of(error)
                    status = MESSAGES["Status"](code=code.value[0], message=details)
                    await context.write(
                        MESSAGES["PredictionResponse"](sequence_id=request.sequence_id, status=status)
                    )

    async def _answer(self, asked: Any, write: Callable[[Any], Awaitable[None]]) -> None:
        name, version = asked.model_name, asked.model_version
        if not name:
            raise Refusal(500, "BadRequest", "Parameter model_name is required.")
        headers = [(NAMED_INPUTS, b""), (REQUEST_ID, str(uuid.uuid4()).encode())]
        headers += [(SEQUENCE_ID.encode(), asked.sequence_id.encode())] if asked.sequence_id else []
        inputs = once_each([(each.key, each.value) for each in asked.input])
        request = Request(marshal.dumps(inputs), headers, codec=CODEC)
        if request_trace := current_request_trace():
            request_trace.as_sent = functools.partial(_as_sent, asked)
        endpoint = self._predictions.server.endpoints.get(name)
        with recorded(endpoint) if endpoint else contextlib.nullcontext():
            try:
                deployment = find_deployment(self._predictions.server, name, version)
                result = await self._predictions.answer(deployment, version, request, result_unless_cancelled)
            except Refusal as error:
                # TorchServe's clients expect INTERNAL for an unknown model and for a full queue.
                raise Refusal(500, error.kind, error.message) from None
            if result.has_failed:
                raise _refusal_in(result)
        response = MESSAGES["PredictionResponse"]
        if result.rest is None:
            return await write(response(prediction=result.body))
        try:
            await write(response(prediction=result.body))
            async for piece in result.rest:
                await write(response(prediction=piece))
        finally:
            result.rest.close()
        if failure := result.rest.failure:
            raise (
                _refusal_in(failure)
                if isinstance(failure, Result)
                else in_its_own_words(failure, name, version)
            )
        return None


def _as_sent(asked: Any) -> Captured:
    return Captured(asked.SerializeToString(), [("", asked.input[0].value)] if len(asked.input) == 1 else [])


def _refusal_in(result: Result) -> Refusal:
    status = int(header(result.headers, RAISED_STATUS) or result.status)
    return Refusal(status, "InternalServer", json.loads(result.body)["message"])


class GrpcManagement:
    def __init__(self, management: Management, takes_models: bool, tokens: Tokens | None) -> None:
        self._management, self._takes_models, self._tokens = management, takes_models, tokens

    def service(self) -> Any:
        calls = {
            "DescribeModel": self._describe,
            "ListModels": self._list,
            "RegisterModel": self._register,
            "ScaleWorker": self._scale,
            "SetDefault": self._set_default,
            "UnregisterModel": self._unregister,
        }
        methods = {
            name: _method(grpc.unary_unary_rpc_method_handler, self._rpc(call), name)
            for name, call in calls.items()
        }
        return grpc.method_handlers_generic_handler(
            "org.pytorch.serve.grpc.management.ManagementAPIsService", methods
        )

    def _rpc(self, call: Callable[[Any], Awaitable[str]]) -> Callable[[Any, Any], Awaitable[Any]]:
        async def answer(request: Any, context: Any) -> Any:
            async with _guarded(context, self._tokens, "management"):
                return MESSAGES["ManagementResponse"](msg=await call(request))

        return answer

    def _check_model_api(self) -> None:
        if not self._takes_models:
            raise Refusal(403, "Model", "Model API disabled")

    async def _describe(self, asked: Any) -> str:
        return pretty(
            await self._management.describe(asked.model_name, asked.model_version, asked.customized)
        )

    async def _list(self, asked: Any) -> str:
        return pretty(self._management.list_models(asked.limit, asked.next_page_token))

    async def _register(self, asked: Any) -> str:
        self._check_model_api()
        if asked.initial_workers > MAX_WORKERS:
            raise Refusal(400, "BadRequest", f"initial_workers must be at most {MAX_WORKERS}.")
        given = {field.name: value for field, value in asked.ListFields()}
        given["synchronous"] = asked.synchronous
        return (await self._management.register(RegisterCall(**given))).text

    async def _scale(self, asked: Any) -> str:
        least = asked.min_worker or 1
        scaled = self._management.scale(
            asked.model_name, asked.model_version, least, asked.max_worker or least, asked.synchronous
        )
        return (await scaled).text

    async def _set_default(self, asked: Any) -> str:
        return self._management.set_default(asked.model_name, asked.model_version).text

    async def _unregister(self, asked: Any) -> str:
        self._check_model_api()
        return (await self._management.unregister(asked.model_name, asked.model_version)).text
