"""The runtime API that boto3 calls: /endpoints/NAME/invocations."""

import functools
import json
import struct
import zlib
from collections.abc import AsyncIterator

from haizen.core.errors import BadInput, HaizenError, NotFound, NotReady, Overloaded, TooLarge
from haizen.core.messages import VERSION_HEADER, Headers, Rest, Result, header, notices_in, plain_error_result
from haizen.platforms.sagemaker.front.aws import aws_error, refusal_of_a_key
from haizen.platforms.sagemaker.front.invocations import TARGET_MODEL, Invocations
from haizen.platforms.sagemaker.messages import ATTRIBUTES, ONLY_VARIANT
from haizen.server.scheduler.endpoint import Endpoint
from haizen.server.scheduler.server import Server
from haizen.server.transport.bodies import BodyReader
from haizen.server.transport.calls import HttpCall, Routes
from haizen.server.transport.routing import Route

_INVOKED = b"x-amzn-invoked-production-variant"
_PART_BYTES = 1 << 20
_MAX_MESSAGE = 2048


class _Refusal(HaizenError):
    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status, self.code = status, code


def runtime_routes(invocations: Invocations) -> list[Route]:
    route = Routes(BodyReader(invocations.server.limits), _as_aws_error)
    return [
        route("POST", "/endpoints/{name}/invocations", functools.partial(_invoke, invocations)),
        route(
            "POST", "/endpoints/{name}/invocations-response-stream", functools.partial(_stream, invocations)
        ),
    ]


def _variants(endpoint: Endpoint) -> dict[str, str]:
    """Maps variant names to versions. One with no alias goes by its number, unless it is the only one."""
    if not endpoint.labels and len(endpoint.deployments) == 1:
        return {ONLY_VARIANT: endpoint.deployment.version}
    named = {version: label for label, version in endpoint.labels.items()}
    return {named.get(each.version, each.version): each.version for each in endpoint.deployments}


def _variant(endpoint: Endpoint, call: HttpCall) -> str | None:
    if not (name := header(call.headers, b"x-amzn-sagemaker-target-variant").decode("latin-1")):
        return None
    variants = _variants(endpoint)
    if name == ONLY_VARIANT and not endpoint.labels:
        return None
    if name not in variants or not (found := endpoint.version(variants[name])):
        raise _Refusal(
            400, "ValidationError", f"Variant {name[:100]} not found; there is {', '.join(variants)}."
        )
    return name if name in endpoint.labels else str(found.number)


def _endpoint(server: Server, call: HttpCall) -> Endpoint:
    name = call.parts["name"]
    try:
        endpoint = server.endpoint(name)
    except NotFound as error:
        raise _Refusal(
            400, "ValidationError", f"Endpoint {name[:100]} of account local not found. ({error})"
        ) from None
    # A request for another model is refused, since this endpoint's model would answer wrongly.
    for unknown in (TARGET_MODEL, b"x-amzn-sagemaker-inference-component"):
        if header(call.headers, unknown) not in (b"", endpoint.name.encode()):
            raise _Refusal(
                400,
                "ValidationError",
                f"Endpoint {name} has one model, and does not take {unknown.decode()}.",
            )
    return endpoint


async def _answer(invocations: Invocations, call: HttpCall, headers: Headers) -> Result:
    endpoint = _endpoint(invocations.server, call)
    result = await invocations.answer(call, endpoint, headers, _variant(endpoint, call))
    if result.status < 400:
        version = header(result.headers, VERSION_HEADER).decode()
        variant = next((name for name, each in _variants(endpoint).items() if each == version), version)
        variant = variant if endpoint.labels or endpoint.split else ONLY_VARIANT
        return result._replace(headers=[(_INVOKED, variant.encode()), *result.headers])
    if result.rest:
        result.rest.close()
    return _model_error(result)


def _passed_on(result: Result, type_name: bytes) -> Headers:
    given = [(type_name, header(result.headers, b"content-type"))]
    given += [(name, header(result.headers, name)) for name in (ATTRIBUTES, _INVOKED, VERSION_HEADER)]
    given += notices_in(result.headers)
    return [pair for pair in given if pair[1]]


async def _invoke(invocations: Invocations, call: HttpCall) -> Result:
    result = await _answer(invocations, call, call.headers)
    return (
        result
        if result.has_failed
        else result._replace(status=200, headers=_passed_on(result, b"content-type"))
    )


async def _stream(invocations: Invocations, call: HttpCall) -> Result:
    headers = [
        (b"accept" if n == b"x-amzn-sagemaker-accept" else n, v) for n, v in call.headers if n != b"accept"
    ]
    result = await _answer(invocations, call, headers)
    if result.has_failed:
        return result
    sent = [
        (b"content-type", b"application/vnd.amazon.eventstream"),
        *_passed_on(result, b"x-amzn-sagemaker-content-type"),
    ]
    return Result(200, sent, _parts(result.body), rest=_Events(result.rest) if result.rest else None)


def _model_error(failure: Result) -> Result:
    """Reports a model's failure with status 424, which clients do not retry, whatever its own was."""
    text, status = failure.body.decode(errors="replace").strip()[:_MAX_MESSAGE], failure.status
    side = "client" if status < 500 else "server"
    message = f'Received {side} error ({status}) from model with message "{text}".'
    return aws_error(424, "ModelError", message, OriginalStatusCode=status, OriginalMessage=text)


def _as_aws_error(error: HaizenError) -> Result:
    if isinstance(error, _Refusal):
        return aws_error(error.status, error.code, str(error))
    if refusal := refusal_of_a_key(error):
        return refusal
    if isinstance(error, NotReady):
        return aws_error(429, "ModelNotReadyException", str(error))
    if isinstance(error, Overloaded):
        return aws_error(503, "ServiceUnavailable", str(error))
    if isinstance(error, BadInput | TooLarge):
        return aws_error(400, "ValidationError", str(error))
    return _model_error(plain_error_result(error))


class _Events:
    """A reply's pieces as an AWS event stream. A failure becomes an event, so the reply ends cleanly."""

    failure: Result | HaizenError | None = None

    def __init__(self, pieces: Rest) -> None:
        self._pieces = pieces

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for piece in self._pieces:
            yield _parts(piece)
        if failure := self._pieces.failure:
            text = (
                failure.body.decode(errors="replace").strip() if isinstance(failure, Result) else str(failure)
            )
            code = "ModelInvocationTimeExceeded" if failure.status == 504 else "StreamBroken"
            payload = json.dumps({"Message": text[:_MAX_MESSAGE], "ErrorCode": code}).encode()
            yield _frame({":message-type": "exception", ":exception-type": "ModelStreamError"}, payload)

    def close(self) -> None:
        self._pieces.close()


def _parts(data: bytes) -> bytes:
    fields = {":message-type": "event", ":event-type": "PayloadPart"}
    return b"".join(
        _frame(fields, data[start : start + _PART_BYTES]) for start in range(0, len(data), _PART_BYTES)
    )


def _frame(fields: dict[str, str], payload: bytes) -> bytes:
    headers = b"".join(
        bytes([len(name)]) + name.encode() + struct.pack(">BH", 7, len(value)) + value.encode()
        for name, value in fields.items()
    )
    return _with_checksum(
        _with_checksum(struct.pack(">II", 16 + len(headers) + len(payload), len(headers))) + headers + payload
    )


def _with_checksum(data: bytes) -> bytes:
    return data + struct.pack(">I", zlib.crc32(data))
