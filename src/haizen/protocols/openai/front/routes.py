"""OpenAI's routes, but for the list of models."""

import functools

from haizen.core.errors import BadInput
from haizen.core.messages import Result
from haizen.protocols.model_apis.common import EMBED
from haizen.protocols.model_apis.front.asking import Api
from haizen.protocols.openai.common import CODEC, error_reply
from haizen.server.scheduler.server import Server
from haizen.server.transport.calls import HttpCall
from haizen.server.transport.routing import Route

# No task does these, so each path has what a model would have to do.
_NOT_SERVED = {
    "/v1/chat/completions": "generate text",
    "/v1/completions": "generate text",
    "/v1/responses": "generate text",
    "/v1/audio/transcriptions": "transcribe speech",
    "/v1/audio/translations": "translate speech",
}


def openai_routes(server: Server) -> list[Route]:
    api = Api(server, error_reply)
    return [
        api.post("/v1/embeddings", EMBED, CODEC, "embeddings"),
        *(api.route(path, functools.partial(_refuse, action)) for path, action in _NOT_SERVED.items()),
    ]


async def _refuse(action: str, call: HttpCall) -> Result:
    """Answers 400, since the clients would retry a 501."""
    raise BadInput(f"haizen does not {action}; of OpenAI's API it serves /v1/embeddings and /v1/models")
