"""GET /v1/models and /v1/models/ID, whose paths OpenAI's API shares with TensorFlow Serving and KServe."""

import time
from typing import Any

from haizen.core.messages import Headers, Result, header, json_result
from haizen.protocols.model_apis.front.asking import Api
from haizen.protocols.openai.common import error_reply
from haizen.server.scheduler.server import Server
from haizen.server.transport.calls import HttpCall
from haizen.server.transport.routing import Route

_STARTED = int(time.time())  # OpenAI's `created` is required, and a model has no date of its own.


def model_entry(name: str) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": _STARTED, "owned_by": "haizen"}


def model_list(server: Server) -> dict[str, Any]:
    """Lists the endpoints that the request's key may call, with KServe's key beside OpenAI's."""
    names = list(server.visible())
    return {"models": names, "object": "list", "data": [model_entry(name) for name in names]}


def shared_with_openai(route: Route, server: Server) -> Route:
    """Lets OpenAI's own clients have OpenAI's errors on /v1/models or /v1/models/{rest}.

    The APIs' answers merge into one object, but `error` is an object in one and a string in the others.
    """

    async def answer(call: HttpCall) -> Result:
        if (name := call.parts.get("rest")) is None:
            return json_result(model_list(server))
        server.endpoint(name)
        return json_result(model_entry(name))

    return Api(server, error_reply).beside(route, _is_openais, answer)


def _is_openais(headers: Headers) -> bool:
    # In a browser the client cannot set its user agent, but it still sends its generator's header.
    return b"OpenAI/" in header(headers, b"user-agent") or bool(header(headers, b"x-stainless-lang"))
