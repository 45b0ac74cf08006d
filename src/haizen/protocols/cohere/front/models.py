"""GET /v1/models and /v1/models/NAME for Cohere's own clients."""

from typing import Any

from haizen.core.messages import Result, json_result
from haizen.protocols.cohere.common import error_reply, is_coheres_client
from haizen.protocols.model_apis.common import EMBED, RERANK
from haizen.protocols.model_apis.front.asking import Api
from haizen.server.scheduler.endpoint import Endpoint
from haizen.server.scheduler.server import Server
from haizen.server.transport.calls import HttpCall
from haizen.server.transport.routing import Route

_CAPABILITIES = {"embed": EMBED, "rerank": RERANK}  # Cohere calls these a model's "endpoints".


def shared_with_cohere(route: Route, server: Server) -> Route:
    """Cohere's `models` is a list of objects and KServe's a list of names, so the replies cannot merge."""

    async def answer(call: HttpCall) -> Result:
        if (name := call.parts.get("rest")) is not None:
            return json_result(_entry(server.endpoint(name)))
        wanted, entries = call.parameters.get("endpoint"), map(_entry, server.visible().values())
        return json_result(
            {"models": [each for each in entries if not wanted or wanted in each["endpoints"]]}
        )

    return Api(server, error_reply).beside(route, is_coheres_client, answer)


def _entry(endpoint: Endpoint) -> dict[str, Any]:
    description = endpoint.deployment.description
    return {
        "name": endpoint.name,
        "endpoints": [
            name
            for name, capability in _CAPABILITIES.items()
            if description and capability.suits(description)
        ],
        "context_length": description.facts.max_tokens if description else None,
    }
