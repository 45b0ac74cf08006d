"""TEI's /info, from a model's description."""

from typing import Any

from haizen.core.modality import modality_named
from haizen.core.predictor import Description
from haizen.core.version import __version__
from haizen.protocols.model_apis.common import CLASSIFY, EMBED, RERANK, Capability
from haizen.server.scheduler.endpoint import Endpoint

_POOLINGS = {"last": "last_token"}  # TEI spells the others as haizen does, if it has them.
ANY_OF_TEIS = Capability(
    "embed, rerank or classify text",
    lambda signature: any(capability.matches(signature) for capability in (EMBED, RERANK, CLASSIFY)),
)


def info_of(endpoint: Endpoint) -> dict[str, Any]:
    """Describes the version with the most traffic. Its limits are haizen's, under TEI's names."""
    deployment = endpoint.deployment
    description = deployment.described()
    max_tokens = description.facts.max_tokens
    return {
        "model_id": endpoint.name,
        "model_sha": None,
        # A compiled build's name is its engine and its precision.
        "model_dtype": description.build.rpartition(" ")[2],
        "served_model_name": endpoint.name,
        "model_type": _type_of(description),
        "max_input_length": max_tokens,
        "max_batch_tokens": max_tokens and max_tokens * description.max_batch,
        "max_batch_requests": description.max_batch,
        "max_client_batch_size": modality_named(description.signatures[0].takes).most_instances,
        "max_concurrent_requests": deployment.limits.queue_requests,
        "auto_truncate": any(each.name == "truncate" for each in description.signatures[0].schema.parameters),
        "tokenization_workers": max(len(deployment.pool.ready), 1),
        "version": __version__,
        "sha": None,
        "docker_label": None,
    }


def _type_of(description: Description) -> dict[str, Any]:
    """A task that TEI lacks goes by its own name."""
    facts, first = description.facts, description.signatures[0]
    if EMBED.suits(description):
        return {"embedding": {"pooling": "+".join(_POOLINGS.get(each, each) for each in facts.pooling)}}
    labels = facts.labels or ("LABEL_0",) * RERANK.suits(description)
    classes = {
        "id2label": {str(index): label for index, label in enumerate(labels)},
        "label2id": {label: index for index, label in enumerate(labels)},
    }
    if RERANK.suits(description):
        return {"reranker": classes}
    is_a_classifier = CLASSIFY.suits(description) or first.gives == "classes"
    return {"classifier" if is_a_classifier else first.name: classes}
