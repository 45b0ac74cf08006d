"""A query and documents in, and the documents' order out."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from haizen.core.errors import BadInput
from haizen.core.predictor import Signature
from haizen.core.task_schema import ModelFacts
from haizen.core.tensors import Array, Tensors
from haizen.tasks.base import Prepared, Task
from haizen.tasks.common.classes.leads import score_lead
from haizen.tasks.common.classes.scores import SCORE_TOLERANCE, activated, scores_are_close
from haizen.tasks.common.features import Features
from haizen.tasks.common.pairs.classifying import TextClassifier
from haizen.tasks.common.pairs.ranking import Ranker
from haizen.tasks.common.pairs.rows import LogitsReader, ranking_features, row_features
from haizen.tasks.common.text.encoder import TextEncoder
from haizen.tasks.compiling import TaskCompiler
from haizen.tasks.rerank.config import RerankConfig

_PLACES_COMPARED = 3
# Two documents tie if their logits are within both of these, the second being a share of all logits' range.
_TIE, _TIE_SHARE = 0.25, 0.05


class _PairScorer(TextClassifier):
    def prepare(self, instance: Any, parameters: Mapping[str, Any], notices: dict[str, str]) -> Prepared:
        if isinstance(instance, str):
            raise BadInput(
                'a reranker scores no lone text; send {"query", "documents"} or {"text", "text_pair"}'
            )
        return super().prepare(instance, parameters, notices)


class Rerank(Ranker, Task[RerankConfig]):
    config_type = RerankConfig
    agreement = (
        f"the same best {_PLACES_COMPARED} documents in order, but for near ties, "
        f"and every score within {SCORE_TOLERANCE}"
    )

    def __init__(self, config: RerankConfig, graph: Signature, folder: Path) -> None:
        encoder = TextEncoder(config.text, graph, folder)
        Task.__init__(self, config, graph, folder)
        Ranker.__init__(self, config.classes, encoder)
        self._read = LogitsReader(config.classes, graph)
        self.padding = encoder.padding
        self.facts = ModelFacts(config.text.max_tokens, config.classes.labels)
        self.companions = (_PairScorer(config.classes, graph, encoder),)
        # Without logits every score is as near its tolerance as any other, so no instance is a close call.
        self.ranks = self.activation == "sigmoid"

    @staticmethod
    def compiler() -> TaskCompiler[Any]:
        from haizen.tasks.rerank.compiling import RerankCompiler

        return RerankCompiler()

    def read(self, feeds: Tensors, outputs: Tensors) -> Tensors:
        return self._read(feeds, outputs)

    def agrees(self, numbers: Tensors, reference: Tensors) -> bool:
        logits, expected = numbers["logits"], reference["logits"]
        if not np.isfinite(logits).all():
            return False
        # Each place must go to the reference's document, or to one that ties with it there.
        ours, theirs = (np.argsort(-each, kind="stable")[:_PLACES_COMPARED] for each in (logits, expected))
        is_in_order = bool(np.abs(expected[ours] - expected[theirs]).max() <= _tie(expected))
        return is_in_order and scores_are_close(logits, expected, self.activation)

    def lead(self, numbers: Tensors, answer: Tensors) -> float:
        ordered = numbers["logits"][np.argsort(-answer["logits"], kind="stable")]
        places = range(min(_PLACES_COMPARED, len(ordered) - 1))
        leads = [ordered[place] - ordered[place + 1 :].max() + _tie(ordered) for place in places]
        return float(np.min([*leads, score_lead(numbers["logits"], answer["logits"])]))

    def scores(self, numbers: Tensors) -> Array:
        return activated(numbers["logits"], self.activation)

    def input_features(self, feeds: Tensors) -> Features:
        return row_features(feeds)

    def prediction_features(self, numbers: Tensors) -> Features:
        return ranking_features(numbers["logits"])


def _tie(logits: Array) -> float:
    return min(_TIE, _TIE_SHARE * float(np.ptp(logits)))
