"""Cohere's routes. Jina's clients call /v1/rerank too."""

from haizen.protocols.cohere.common import CODEC, error_reply
from haizen.protocols.model_apis.common import EMBED, RERANK
from haizen.protocols.model_apis.front.asking import Api
from haizen.server.scheduler.server import Server
from haizen.server.transport.routing import Route

_CAPABILITIES = {"/v1/rerank": RERANK, "/v2/rerank": RERANK, "/v1/embed": EMBED, "/v2/embed": EMBED}


def cohere_routes(server: Server) -> list[Route]:
    api = Api(server, error_reply)
    return [api.post(path, capability, CODEC, path) for path, capability in _CAPABILITIES.items()]
