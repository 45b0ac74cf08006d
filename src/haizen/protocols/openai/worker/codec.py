"""The body of POST /v1/embeddings, and its reply."""

import functools
from typing import Any, Literal

from haizen.core.errors import HaizenError
from haizen.core.messages import Request, Result, Target
from haizen.core.predictor import Call, Description
from haizen.protocols.model_apis.worker.bodies import (
    Body,
    Count,
    as_body,
    json_reply,
    read_object,
    warnings_of,
)
from haizen.protocols.model_apis.worker.embedding import embedding_call, texts_in, vectors_of, written
from haizen.protocols.openai.common import error_reply
from haizen.runtime.codec import Encode


class _Embeddings(Body):
    input: Any
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Count | None = None
    user: str = ""  # It changes no answer.
    # These are the embed task's own, which a client sends through `extra_body`.
    prompt_name: str | None = None
    normalize: bool | None = None
    truncate: bool | None = None
    truncation_direction: str | None = None


class OpenAiCodec:
    def decode(self, request: Request, description: Description) -> tuple[Call, Encode]:
        name = Target.of(request).name
        body = as_body(read_object(request.body, name), _Embeddings)
        options = {
            "dimensions": body.dimensions,
            # OpenAI's shortened vectors have unit length, whatever the model's own have.
            "normalize": True if body.dimensions and body.normalize is None else body.normalize,
            "prompt_name": body.prompt_name,
            "truncate": body.truncate,
            "truncation_direction": body.truncation_direction,
        }
        call = embedding_call(name, description, texts_in(body.input, "input"), options)
        return call, functools.partial(_encode, name, body.encoding_format)

    def encode_error(self, error: HaizenError) -> Result:
        return error_reply(error)


def _encode(name: str, form: str, call: Call, answers: list[Any]) -> Result:
    reply = {
        "object": "list",
        "model": name,
        "data": [
            {"object": "embedding", "index": index, "embedding": vector}
            for index, vector in enumerate(written(vectors_of(call, answers), form))
        ],
        "usage": {"prompt_tokens": call.tokens, "total_tokens": call.tokens},
    }
    warnings = warnings_of(call)
    return json_reply(reply | {"warnings": warnings} if warnings else reply)
