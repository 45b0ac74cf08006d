"""Each way in which the soak sends a model one row of numbers."""

import json
import struct
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import grpc
from light_client import Http, infer_method, infer_request
from soak_models import PIECES

VERSION = "x-haizen-version"
_VERTEX = "/v1/projects/soak/locations/here/endpoints/{}:predict"


class Wrong(Exception):
    """The server gave something that it must not."""


@dataclass
class Answer:
    status: int  # Over gRPC, 400 for INVALID_ARGUMENT and 500 for any other failure.
    version: int | None = None
    row: list[float] | None = None
    is_cut: bool = False  # A stream that ended early, and said so.
    text: str = ""


@dataclass
class Clients:
    http: Http
    channel: grpc.aio.Channel


Way = Callable[[Clients, str, list[Any]], Awaitable[Answer]]


def _json(path: str, wrap: Callable[[list[Any]], Any], unwrap: Callable[[Any], list[float]]) -> Way:
    async def ask(clients: Clients, name: str, row: list[Any]) -> Answer:
        reply = await clients.http.post(path.format(name), json.dumps(wrap(row)).encode())
        if not reply.is_whole:
            raise Wrong(f"the connection closed after {reply}")
        if reply.status != 200:
            # SageMaker's runtime wraps the model's status.
            status = json.loads(reply.body)["OriginalStatusCode"] if reply.status == 424 else reply.status
            return Answer(status, text=reply.body.decode())
        return Answer(200, int(reply.headers[VERSION]), unwrap(json.loads(reply.body)))

    return ask


def _instances(path: str) -> Way:
    return _json(path, lambda row: {"instances": [row]}, lambda value: value["predictions"][0])


def _bare(path: str) -> Way:
    return _json(path, list, list)


async def _grpc(clients: Clients, name: str, row: list[Any]) -> Answer:
    request = infer_request(name, "FP32", [1, len(row)], struct.pack(f"{len(row)}f", *row), str(row))
    try:
        reply = await (call := infer_method(clients.channel)(request))
    except grpc.aio.AioRpcError as error:
        return Answer(400 if error.code() == grpc.StatusCode.INVALID_ARGUMENT else 500, text=repr(error))
    if reply.id != request.id:
        raise Wrong(f"the request {request.id} got the reply {reply.id}")
    version = int((await call.trailing_metadata())[VERSION])
    return Answer(200, version, list(struct.unpack("2f", reply.raw_output_contents[0])))


async def _stream(clients: Clients, name: str, row: list[Any]) -> Answer:
    reply = await clients.http.post(f"/predict/{name}", json.dumps(row).encode())
    if reply.status != 200:
        return Answer(reply.status, text=reply.body.decode())
    pieces = [json.loads(line) for line in reply.body.splitlines()]
    count = PIECES if reply.is_whole else len(pieces)
    if pieces != [[number, *pieces[0][1:]] for number in range(count)]:
        raise Wrong(f"a stream had the pieces {pieces}")
    return Answer(200, int(reply.headers[VERSION]), pieces[0][1:], not reply.is_whole)


_OF_ARRAYS = {
    "native": _instances("/predict/{}"),
    "TensorFlow Serving": _instances("/v1/models/{}:predict"),
    "Open Inference, HTTP": _json(
        "/v2/models/{}/infer",
        lambda row: {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, len(row)], "data": row}]},
        lambda value: value["outputs"][0]["data"],
    ),
    "Open Inference, gRPC": _grpc,
    "SageMaker": _instances("/endpoints/{}/invocations"),
    "Vertex AI": _instances(_VERTEX),
}
WAYS: dict[str, dict[str, Way]] = {
    "graph": _OF_ARRAYS,
    "function": _OF_ARRAYS,
    "pipeline": _OF_ARRAYS,
    "stream": {"native, streamed": _stream},
    "handler": {"TorchServe": _bare("/predictions/{}"), "native": _bare("/predict/{}")},
}
