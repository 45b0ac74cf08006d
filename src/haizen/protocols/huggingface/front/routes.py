"""POST /hf/NAME for InferenceClient, and TEI's routes: under that path, and some at the root too."""

import dataclasses
import functools

from haizen.core.errors import HaizenError, NotFound, NotReady
from haizen.core.messages import Result, json_result
from haizen.protocols.cohere import common as cohere
from haizen.protocols.huggingface.common import CODEC, OWN_TASK, error_reply
from haizen.protocols.huggingface.front.info import ANY_OF_TEIS, info_of
from haizen.protocols.model_apis.common import CLASSIFY, EMBED, RERANK
from haizen.protocols.model_apis.front.asking import Api
from haizen.protocols.model_apis.front.scanning import has_key
from haizen.server.scheduler.server import Server
from haizen.server.transport.calls import Answer, HttpCall
from haizen.server.transport.routing import Route


def huggingface_routes(server: Server) -> list[Route]:
    api, two_dialects = Api(server, error_reply), Api(server, _error_for_both)
    own_task = api.only("POST", functools.partial(api.ask, capability=None, codec=CODEC, method=OWN_TASK))
    answers: dict[str, Answer] = {
        name: api.only("POST", functools.partial(api.ask, capability=capability, codec=CODEC, method=name))
        for name, capability in {"embed": EMBED, "similarity": EMBED, "predict": CLASSIFY}.items()
    }
    answers["rerank"] = api.only("POST", functools.partial(_rerank, api))
    answers["info"] = api.only("GET", functools.partial(_info, api))
    answers["health"] = api.only("GET", functools.partial(_health, server))

    async def under_a_model(call: HttpCall) -> Result:
        if answer := answers.get(call.parts["rest"]):
            return await answer(call)
        raise NotFound(f"there is no route {call.path[:200]!r}; /hf/NAME has: {', '.join(answers)}")

    # At the root, /predict is haizen's own and POST / is SageMaker's control plane.
    return [
        *(api.route(f"/{name}", answers[name]) for name in ("embed", "similarity", "info")),
        two_dialects.route("/rerank", answers["rerank"]),
        dataclasses.replace(api.route("/health", answers["health"]), need="nothing"),
        api.route("/hf/{name}", own_task),
        api.route("/hf/{name}/{rest:path}", under_a_model),
    ]


def _error_for_both(error: HaizenError) -> Result:
    """Adds Jina's key, since the front may refuse a request before it knows the dialect."""
    return error_reply(error, detail=str(error))


async def _rerank(api: Api, call: HttpCall) -> Result:
    """`texts` is TEI's dialect, and `documents` is Jina's."""
    if name := call.parts.get("name"):
        call.endpoint = api.server.endpoint(name)  # A wrong name is refused before the body is read.
    if await has_key(await call.checked_body(), "documents"):
        return await api.ask(call, RERANK, cohere.CODEC, cohere.JINA_RERANK)
    return await api.ask(call, RERANK, CODEC, "rerank")


async def _info(api: Api, call: HttpCall) -> Result:
    if name := call.parts.get("name"):
        return json_result(info_of(api.server.endpoint(name)))
    return json_result(info_of(api.the_only_one(ANY_OF_TEIS)))


async def _health(server: Server, call: HttpCall) -> Result:
    if name := call.parts.get("name"):
        if not (deployment := server.endpoint(name).deployment).can_answer:
            raise NotReady(f"{name} is {deployment.state}")
    elif not server.is_ready():
        raise NotReady("a model is not ready")
    return Result(200, [], b"")
