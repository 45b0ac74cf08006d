"""Each task's answer for one instance, with the keys that transformers' pipelines give it."""

from collections.abc import Callable, Mapping
from typing import Any

from haizen.core.predictor import Signature
from haizen.protocols.huggingface.worker.tei import labels_of

Present = Callable[[Any, Mapping[str, Any]], Any]  # It takes an answer and the call's parameters.
_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def _boxes(found: Any, parameters: Mapping[str, Any]) -> Any:
    return [
        {
            "label": each["label"],
            "score": each["score"],
            "box": dict(zip(_CORNERS, map(int, each["box"]), strict=True)),
        }
        for each in found
    ]


def _entities(found: Any, parameters: Mapping[str, Any]) -> Any:
    are_tokens = str(parameters.get("aggregation_strategy", "")).lower() == "none"
    return [
        {
            "entity" if are_tokens else "entity_group": each["label"],
            "score": each["score"],
            "word": each["text"],
            "start": each["start"],
            "end": each["end"],
        }
        for each in found
    ]


def _tokens(ranked: Any, parameters: Mapping[str, Any]) -> Any:
    return [
        {
            "score": each["score"],
            "token": each["token"],
            "token_str": each["label"],
            "sequence": each["sequence"],
        }
        for each in ranked
    ]


def _masks(classes: Any, parameters: Mapping[str, Any]) -> Any:
    """Semantic segmentation has no score, in transformers' pipeline too."""
    return [{"label": each["label"], "score": None, "mask": each["mask"]["b64"]} for each in classes]


_BY_NAME: dict[str, Present] = {
    "detect": _boxes,
    "tag-text": _entities,
    "fill-mask": _tokens,
    "segment": _masks,
}


def presenter_of(signature: Signature) -> Present:
    """Any other task's answer goes out as it is: a span, a vector, or that of a task from another package."""
    if signature.name in _BY_NAME:
        return _BY_NAME[signature.name]
    if signature.gives == "classes":
        return lambda ranked, parameters: labels_of(ranked)
    return lambda answer, parameters: answer
