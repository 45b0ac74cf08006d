"""A query and its documents, as a call to a reranker."""

from collections.abc import Mapping
from typing import Any

from haizen.core.predictor import Call, Description
from haizen.modalities.conversions import convert
from haizen.protocols.model_apis.common import RERANK
from haizen.protocols.model_apis.worker.bodies import task_parameters


def reranking_call(
    name: str, description: Description, query: str, documents: list[str], options: Mapping[str, Any]
) -> Call:
    """Its one answer is a list of `index` and `score`, best first. `options` are the task's, or None."""
    signature = RERANK.signature(name, description)
    instance = convert({"query": query, "documents": documents}, "value", signature)
    return Call(signature, [instance], task_parameters(options, signature))
