"""The bodies and replies of /v1/embed and /v2/embed."""

import functools
from typing import Any, Literal

from haizen.core.errors import BadInput
from haizen.core.messages import Result
from haizen.core.predictor import Call, Description
from haizen.protocols.cohere.worker.replies import reply_with
from haizen.protocols.model_apis.worker.bodies import Body, Count, as_body
from haizen.protocols.model_apis.worker.embedding import embedding_call, texts_in, vectors_of, written
from haizen.runtime.codec import Encode

# These are the prompts that sentence-transformers looks for in `encode_query` and `encode_document`.
_SEARCH_PROMPTS = {"search_query": ("query",), "search_document": ("document", "passage", "corpus")}
_TRUNCATIONS: dict[str | None, dict[str, Any]] = {
    None: {},
    "NONE": {"truncate": False},
    "START": {"truncate": True, "truncation_direction": "left"},
    "END": {"truncate": True, "truncation_direction": "right"},
}


class _Embed(Body):
    texts: list[Any]
    input_type: Literal["search_query", "search_document", "classification", "clustering"] | None = None
    embedding_types: tuple[Literal["float", "base64"], ...] = ()
    truncate: Literal["NONE", "START", "END"] | None = None
    output_dimension: Count | None = None
    priority: int = 0  # It changes no answer.
    prompt_name: str | None = None  # This is the embed task's own, and outweighs `input_type`.


def decode_embed(
    name: str, description: Description, given: dict[str, Any], version: str
) -> tuple[Call, Encode]:
    body = as_body(given, _Embed)
    options = {
        "prompt_name": body.prompt_name or _prompt_for(body.input_type, description.facts.prompts),
        "dimensions": body.output_dimension,
        **_TRUNCATIONS[body.truncate],
    }
    call = embedding_call(name, description, texts_in(body.texts, "texts"), options)
    return call, functools.partial(_encode, body, version)


def _prompt_for(input_type: str | None, prompts: tuple[str, ...]) -> str | None:
    """Returns the model's prompt for this kind of input, or None to embed as the model does by default."""
    if input_type is None or not prompts:
        return None
    if found := [each for each in (input_type, *_SEARCH_PROMPTS.get(input_type, ())) if each in prompts]:
        return found[0]
    # A model often has a prompt for only one side of a search. If it has only other names, nothing tells
    # which of them is meant.
    known = {each for kind, names in _SEARCH_PROMPTS.items() for each in (kind, *names)}
    if input_type in _SEARCH_PROMPTS and known.isdisjoint(prompts):
        raise BadInput(
            f"input_type {input_type!r} matches none of the model's prompts, so choose one with prompt_name "
            f"in the body, or call /v1/embeddings for none: {', '.join(prompts)}"
        )
    return None


def _encode(body: _Embed, version: str, call: Call, answers: list[Any]) -> Result:
    vectors = vectors_of(call, answers)
    embeddings: Any
    if version == "1" and not body.embedding_types:
        kind, embeddings = "embeddings_floats", written(vectors, "float")
    else:
        forms = dict.fromkeys(body.embedding_types or ["float"])
        kind, embeddings = "embeddings_by_type", {form: written(vectors, form) for form in forms}
    answer = {"response_type": kind, "embeddings": embeddings, "texts": body.texts}
    return reply_with(answer, call, version, {"input_tokens": call.tokens})
