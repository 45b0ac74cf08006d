"""The predictor that serves a TensorFlow archive's inference.py."""

import io
from collections.abc import Sequence
from typing import Any, NamedTuple
from urllib.parse import quote

import grpc
import msgspec
import requests

from haizen.core.errors import SetupError
from haizen.core.messages import Reply, Request
from haizen.core.predictor import Call, Description, Signature
from haizen.platforms.sagemaker.messages import ATTRIBUTES, Archive, ModelServer, custom_attributes
from haizen.platforms.sagemaker.worker.media import JSON
from haizen.platforms.sagemaker.worker.script import (
    as_the_handlers_failure,
    headers_of,
    import_script,
    reply_from,
)
from haizen.platforms.whole_requests import answer_in_turn
from haizen.runtime.python.importing import blaming


class Context(NamedTuple):
    model_name: str | None
    model_version: str | None
    method: str | None
    rest_uri: str
    grpc_port: str | int
    channel: Any
    custom_attributes: str | None
    request_content_type: str
    accept_header: str
    content_length: int | None


class HandlerPredictor:
    def __init__(self, archive: dict[str, Any], name: str, model_server: dict[str, Any]) -> None:
        unpacked, self._server = msgspec.convert(archive, Archive), msgspec.convert(model_server, ModelServer)
        with blaming(unpacked.origin):
            script = import_script(unpacked)
            self._before, self._after = (
                getattr(script, f"{end}_handler", None) for end in ("input", "output")
            )
            if not (hasattr(script, "handler") or self._before or self._after):
                raise SetupError("inference.py defines neither handler nor input_handler and output_handler")
        self._handler = getattr(script, "handler", self._around_the_model)
        self._session = requests.Session()
        self._session.trust_env = False
        options = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
        self._channel = grpc.insecure_channel(f"127.0.0.1:{self._server.grpc_port}", options)
        self.description = Description((Signature("handler", "request", "reply"),), build="sagemaker handler")

    def predict(self, calls: Sequence[Call], alone: bool) -> list[list[Any] | Exception]:
        return answer_in_turn(calls, self._answer)

    def _answer(self, call: Call, request: Request) -> Reply:
        with as_the_handlers_failure():
            return reply_from(self._handler(io.BytesIO(request.body), self._context(request)), JSON, call)

    def _context(self, request: Request) -> Context:
        headers, server = headers_of(request), self._server
        raw = headers.get(ATTRIBUTES.decode())
        given = custom_attributes(raw or "")
        name, version, method = (given.get(f"tfs-{key}") for key in ("model-name", "model-version", "method"))
        name = server.default_model if server.is_multi_model else name
        path = quote(name or server.default_model, safe="") + (
            f"/versions/{quote(version, safe='')}" if version else ""
        )
        return Context(
            name,
            version,
            method,
            f"http://localhost:{server.rest_port}/v1/models/{path}:{quote(method or 'predict', safe='')}",
            server.grpc_port if server.is_multi_model else str(server.grpc_port),
            self._channel,
            raw,
            headers.get("content-type") or JSON,
            headers.get("accept") or JSON,
            len(request.body),
        )

    def _around_the_model(self, data: io.BytesIO, context: Context) -> Any:
        body = self._before(data, context) if self._before else data.read()
        response = self._session.post(context.rest_uri, data=body.encode() if isinstance(body, str) else body)
        if self._after:
            return self._after(response, context)
        if not response.ok:
            raise ValueError(response.text)
        return response.content, JSON
