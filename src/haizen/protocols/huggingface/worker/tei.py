"""The bodies and replies of TEI's /embed, /similarity, /rerank and /predict."""

import functools
from typing import Any, Literal

from msgspec import field
from msgspec.structs import asdict

from haizen.core.errors import BadInput
from haizen.core.messages import Result
from haizen.core.predictor import Call, Description
from haizen.core.task_schema import EVERY_LABEL
from haizen.modalities.conversions import convert_each
from haizen.protocols.model_apis.common import CLASSIFY, Empty
from haizen.protocols.model_apis.worker.bodies import Body, Count, as_body, json_reply, task_parameters
from haizen.protocols.model_apis.worker.embedding import (
    embedding_call,
    texts_in,
    unit_length,
    vectors_of,
    written,
)
from haizen.protocols.model_apis.worker.reranking import reranking_call
from haizen.runtime.codec import Encode
from haizen.serialization.text import preview


class _Truncation(Body):
    truncate: bool | None = None
    truncation_direction: str | None = None

    def truncation(self) -> dict[str, Any]:
        return {"truncate": self.truncate, "truncation_direction": self.truncation_direction}


class _Embed(_Truncation, kw_only=True):
    inputs: Any
    normalize: bool = True
    prompt_name: str | None = None
    dimensions: Count | None = None
    encoding_format: Literal["float"] = "float"  # InferenceClient offers base64, but cannot read it.


class _Sentences(Body):
    source_sentence: str
    sentences: list[str]


class _SimilarityParameters(_Truncation, kw_only=True):
    prompt_name: str | None = None


class _Similarity(Body):
    inputs: _Sentences
    parameters: _SimilarityParameters = field(default_factory=_SimilarityParameters)


class _Rerank(_Truncation, kw_only=True):
    query: str
    texts: list[str]
    raw_scores: bool = False
    return_text: bool = False


class _Predict(_Truncation, kw_only=True):
    inputs: Any
    raw_scores: bool = False


def decode_embed(name: str, description: Description, given: dict[str, Any]) -> tuple[Call, Encode]:
    body = as_body(given, _Embed)
    options = {"normalize": body.normalize, "prompt_name": body.prompt_name, "dimensions": body.dimensions}
    call = embedding_call(name, description, texts_in(body.inputs, "inputs"), options | body.truncation())
    return call, lambda call, answers: json_reply(written(vectors_of(call, answers), "float"))


def decode_similarity(name: str, description: Description, given: dict[str, Any]) -> tuple[Call, Encode]:
    body = as_body(given, _Similarity)
    texts = [body.inputs.source_sentence, *texts_in(body.inputs.sentences, "sentences")]
    return embedding_call(name, description, texts, asdict(body.parameters)), _encode_cosines


def _encode_cosines(call: Call, answers: list[Any]) -> Result:
    vectors = unit_length(vectors_of(call, answers))
    return json_reply((vectors[1:] @ vectors[0]).tolist())


def decode_rerank(name: str, description: Description, given: dict[str, Any]) -> tuple[Call, Encode]:
    body = as_body(given, _Rerank)
    options = {"raw_scores": body.raw_scores, **body.truncation()}
    call = reranking_call(name, description, body.query, texts_in(body.texts, "texts"), options)
    return call, functools.partial(_encode_ranking, body.texts if body.return_text else [])


def _encode_ranking(returned: list[str], call: Call, answers: list[Any]) -> Result:
    ranking = [{"index": each["index"], "score": each["score"]} for each in answers[0]]
    for each in ranking if returned else ():
        each["text"] = returned[each["index"]]
    return json_reply(ranking)


def decode_predict(name: str, description: Description, given: dict[str, Any]) -> tuple[Call, Encode]:
    body = as_body(given, _Predict)
    if body.inputs == []:
        raise Empty("inputs is empty; send at least one text")
    is_a_batch = isinstance(body.inputs, list) and all(isinstance(each, list) for each in body.inputs)
    items = [text_or_pair(each) for each in (body.inputs if is_a_batch else [body.inputs])]
    signature = CLASSIFY.signature(name, description)
    options = {"top_k": EVERY_LABEL, "function_to_apply": "none" if body.raw_scores else None}
    parameters = task_parameters(options | body.truncation(), signature)
    call = Call(signature, convert_each(items, "value", signature), parameters)
    return call, functools.partial(_encode_labels, is_a_batch)


def text_or_pair(item: Any) -> Any:
    """Reads one input of a classifier. A list of two strings is one pair.

    A text is wrapped, since a bare string that spells a pair in JSON would be read as that pair.
    """
    if isinstance(item, str):
        return {"text": item}
    if not isinstance(item, list):
        return item
    if len(item) not in (1, 2) or not all(isinstance(each, str) for each in item):
        raise BadInput(
            f'an input is a string or a pair of them, and a batch is as [["a"], ["b"]]; got {preview(item)}'
        )
    return dict(zip(("text", "text_pair"), item, strict=False))


def labels_of(ranked: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{"label": each["label"], "score": each["score"]} for each in ranked]


def _encode_labels(is_a_batch: bool, call: Call, answers: list[Any]) -> Result:
    return json_reply([labels_of(each) for each in answers] if is_a_batch else labels_of(answers[0]))
