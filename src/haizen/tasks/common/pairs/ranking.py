"""A query and documents in, and the documents' order out."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from haizen.core.errors import BadInput, ModelError
from haizen.core.predictor import Signature
from haizen.core.task_schema import (
    BOOLEAN,
    COUNT,
    COUNT_OUTPUT,
    INTEGER,
    NUMBER,
    STRING,
    RequestParameter,
    TaskSchema,
    array_of,
    object_of,
)
from haizen.core.tensors import Tensors, TensorSpec
from haizen.tasks.common.classes.config import Activation, Classes
from haizen.tasks.common.classes.scores import NOT_FINITE, activated
from haizen.tasks.common.pairs.rows import tokens_in
from haizen.tasks.common.parameters import is_on, top_k, whole_number
from haizen.tasks.common.text.encoder import TextEncoder
from haizen.tasks.common.text.instances import TEXTS, check_fields, text_in, texts_in
from haizen.tasks.common.text.truncation import TRUNCATION_PARAMETERS
from haizen.tasks.prepared import Prepared

_SCHEMA = TaskSchema(
    array_of(object_of(index=INTEGER, score=NUMBER)),
    (TensorSpec("index", "int64", (None, None)), TensorSpec("score", "float32", (None, None)), COUNT_OUTPUT),
    (
        RequestParameter("top_k", "How many documents to return. By default all are", COUNT),
        RequestParameter("raw_scores", "Whether to give logits, and not scores from 0 to 1", BOOLEAN),
        RequestParameter("max_document_tokens", "How many tokens of each document are read at most", COUNT),
        *TRUNCATION_PARAMETERS,
    ),
    instance=object_of(query=STRING, documents=TEXTS),
)


class Ranker:
    signature = Signature("rerank", "object", "ranking", schema=_SCHEMA)
    has_several_rows = True

    def __init__(self, classes: Classes, encoder: TextEncoder) -> None:
        self._encoder = encoder
        self._gives_logits = classes.graph_gives != "scores"
        self.activation: Activation = "sigmoid" if self._gives_logits else "none"

    def prepare(self, instance: Any, parameters: Mapping[str, Any], notices: dict[str, str]) -> Prepared:
        check_fields(instance, "query", "documents")
        # A collection may well hold an empty document, which should not cost the others their scores.
        documents = texts_in(instance["documents"], "documents", may_be_empty=True)
        query = text_in(instance["query"], "query")
        count, is_raw = top_k(parameters, len(documents)), is_on(parameters, "raw_scores")
        if is_raw and not self._gives_logits:
            raise BadInput("raw_scores cannot be given: the graph ends in an activation of its own")
        feeds = self._encoder.encode_pairs(
            [(query, document) for document in documents],
            parameters,
            notices,
            max_second_tokens=whole_number(parameters, "max_document_tokens"),
        )
        return Prepared(feeds, (count, is_raw), tokens_in(feeds))

    def present(self, numbers: Tensors, parameters: Mapping[str, Any], context: Any) -> list[dict[str, Any]]:
        logits, (count, is_raw) = numbers["logits"], context
        if not np.isfinite(logits).all():
            raise ModelError(NOT_FINITE)
        scores = logits if is_raw else activated(logits, self.activation)
        if not self._gives_logits and not 0 <= scores.min() <= scores.max() <= 1:
            raise ModelError("the graph ends in an activation of its own, whose scores are not from 0 to 1")
        # The logits decide the order, since a sigmoid rounds large ones to the same score.
        best = np.argsort(-logits, kind="stable")[:count]
        ranked = zip(best.tolist(), scores[best].tolist(), strict=True)
        return [{"index": index, "score": score} for index, score in ranked]
