"""Clients on loopback that cost little CPU, and that hang up at once when they are cancelled."""

import asyncio
import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import httptools

from haizen.protocols.protos import inference

_INFER = "/inference.GRPCInferenceService/ModelInfer"


@dataclass
class Reply:
    status: int = 0
    headers: dict[str, str] = field(default_factory=dict)
    body: bytes = b""
    is_whole: bool = False

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.decode().lower()] = value.decode()

    def on_body(self, body: bytes) -> None:
        self.body += body

    def on_message_complete(self) -> None:
        self.is_whole = True


def request_bytes(path: str, body: bytes, headers: Mapping[str, object] = {}) -> bytes:
    every = {"Host": "localhost", "Content-Type": "application/json", "Content-Length": len(body), **headers}
    lines = "".join(f"{name}: {value}\r\n" for name, value in every.items())
    return f"POST {path} HTTP/1.1\r\n{lines}\r\n".encode() + body


class Http:
    """It keeps its connections, and opens one more whenever all are in use."""

    def __init__(self, port: int) -> None:
        self.port = port
        self._idle: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []

    async def post(self, path: str, body: bytes, headers: Mapping[str, object] = {}) -> Reply:
        """If the server closes the connection first, the reply is not whole."""
        while self._idle and self._idle[-1][0].at_eof():
            self._idle.pop()[1].close()
        reader, writer = (
            self._idle.pop() if self._idle else await asyncio.open_connection("127.0.0.1", self.port)
        )
        parser = httptools.HttpResponseParser(reply := Reply())
        try:
            with contextlib.suppress(ConnectionError):
                writer.write(request_bytes(path, body, headers))
                while not reply.is_whole and (data := await reader.read(1 << 16)):
                    parser.feed_data(data)
        finally:
            if reply.is_whole and reply.headers.get("connection") != "close":
                self._idle.append((reader, writer))
            else:
                writer.transport.abort()
        reply.status = parser.get_status_code()
        return reply

    def close(self) -> None:
        while self._idle:
            self._idle.pop()[1].close()


def infer_method(channel):
    """Open Inference's ModelInfer."""
    request, response = inference.ModelInferRequest, inference.ModelInferResponse
    return channel.unary_unary(_INFER, request.SerializeToString, response.FromString)


def infer_request(model: str, datatype: str, shape: Sequence[int], data: bytes, id_: str = ""):
    """For a model whose one input is named x."""
    inputs = [{"name": "x", "datatype": datatype, "shape": shape}]
    return inference.ModelInferRequest(model_name=model, id=id_, inputs=inputs, raw_input_contents=[data])
