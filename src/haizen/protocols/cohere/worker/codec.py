"""Cohere's codec, which hands each body to the reader of its route."""

from haizen.core.errors import HaizenError
from haizen.core.messages import Request, Result, Target
from haizen.core.predictor import Call, Description
from haizen.protocols.cohere.common import JINA_RERANK, error_reply, is_coheres_client
from haizen.protocols.cohere.worker.embed import decode_embed
from haizen.protocols.cohere.worker.rerank import decode_rerank_v1, decode_rerank_v2
from haizen.protocols.model_apis.worker.bodies import read_object
from haizen.runtime.codec import Encode


class CohereCodec:
    def decode(self, request: Request, description: Description) -> tuple[Call, Encode]:
        target = Target.of(request)
        name, route = target.name, target.method
        given = read_object(request.body, name)
        if route in ("/v1/embed", "/v2/embed"):
            return decode_embed(name, description, given, "1" if route == "/v1/embed" else "2")
        if route == "/v2/rerank":
            return decode_rerank_v2(name, description, given)
        # On the path that they share, Jina returns the documents by default and Cohere does not. A caller
        # that is not Cohere's own client gets them, since one that wants none can ignore them.
        is_coheres = route != JINA_RERANK and is_coheres_client(request.headers)
        return decode_rerank_v1(name, description, {"return_documents": not is_coheres} | given)

    def encode_error(self, error: HaizenError) -> Result:
        return error_reply(error)
