"""The bodies and replies of /v1/rerank, which Cohere and Jina share, and of /v2/rerank."""

import functools
from typing import Annotated, Any

from msgspec import Meta

from haizen.core.errors import BadInput
from haizen.core.messages import Result
from haizen.core.predictor import Call, Description
from haizen.protocols.cohere.worker.replies import reply_with
from haizen.protocols.model_apis.worker.bodies import Body, Count, as_body
from haizen.protocols.model_apis.worker.reranking import reranking_call
from haizen.runtime.codec import Encode
from haizen.serialization.text import preview

_Document = str | dict[str, Any]


class _V1(Body):
    query: str
    documents: list[_Document]
    return_documents: bool
    top_n: Count | None = None
    rank_fields: Annotated[list[str], Meta(min_length=1, max_length=100)] | None = None
    max_chunks_per_doc: Count = 1
    truncation: bool | None = None  # This one is Jina's.


class _V2(Body):
    query: str
    documents: list[str]
    top_n: Count | None = None
    max_tokens_per_doc: Count = 4096
    priority: int = 0  # It changes no answer.


def decode_rerank_v1(name: str, description: Description, given: dict[str, Any]) -> tuple[Call, Encode]:
    body = as_body(given, _V1)
    if body.max_chunks_per_doc > 1:
        raise BadInput(
            "max_chunks_per_doc can only be 1, since a long document is cut and not split; split it yourself"
        )
    fields = list(dict.fromkeys(body.rank_fields or ["text"]))
    texts = [_text_of(document, position, fields) for position, document in enumerate(body.documents)]
    options = {"top_k": body.top_n, "truncate": body.truncation}
    returned = body.documents if body.return_documents else []
    call = reranking_call(name, description, body.query, texts, options)
    return call, functools.partial(_encode_v1, name, returned)


def _text_of(document: _Document, position: int, fields: list[str]) -> str:
    """Returns the values of the document's fields, in order, one on each line."""
    named = _as_an_object(document)
    for field in fields:
        if not isinstance(named.get(field), str):
            raise BadInput(
                f"documents[{position}] needs the field {preview(field)} as a string, or else rank_fields "
                f"must name others; got {preview(document)}"
            )
    return "\n".join(named[field] for field in fields)


def _as_an_object(document: _Document) -> dict[str, Any]:
    return {"text": document} if isinstance(document, str) else document


def decode_rerank_v2(name: str, description: Description, given: dict[str, Any]) -> tuple[Call, Encode]:
    body = as_body(given, _V2)
    options = {"top_k": body.top_n, "max_document_tokens": body.max_tokens_per_doc}
    return reranking_call(name, description, body.query, body.documents, options), _encode_v2


def _results(answers: list[Any]) -> list[dict[str, Any]]:
    return [{"index": each["index"], "relevance_score": each["score"]} for each in answers[0]]


def _encode_v1(name: str, returned: list[_Document], call: Call, answers: list[Any]) -> Result:
    results = _results(answers)
    for each in results if returned else ():
        each["document"] = _as_an_object(returned[each["index"]])
    for_jina = {"model": name, "usage": {"total_tokens": call.tokens}}
    return reply_with({"results": results, **for_jina}, call, "1", {"search_units": 1})


def _encode_v2(call: Call, answers: list[Any]) -> Result:
    return reply_with({"results": _results(answers)}, call, "2", {"search_units": 1})
