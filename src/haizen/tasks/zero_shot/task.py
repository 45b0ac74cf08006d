"""A text and labels of the client's choice in, and those labels ranked out.

A text without labels, or a pair of texts, gets the model's own classes, as from classify-text.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from haizen.core.errors import BadInput, ModelError
from haizen.core.predictor import Signature
from haizen.core.task_schema import (
    BOOLEAN,
    COUNT,
    COUNT_OUTPUT,
    STRING,
    ModelFacts,
    RequestParameter,
    object_of,
)
from haizen.core.tensors import Array, Tensors
from haizen.serialization.text import preview
from haizen.tasks.base import Prepared, Task
from haizen.tasks.common.classes.leads import score_lead, top_lead
from haizen.tasks.common.classes.scores import NOT_FINITE, SCORE_TOLERANCE, activated, scores_are_close
from haizen.tasks.common.features import Features
from haizen.tasks.common.pairs.classifying import TextClassifier
from haizen.tasks.common.pairs.rows import LogitsReader, ranking_features, row_features, tokens_in
from haizen.tasks.common.parameters import is_on, top_k
from haizen.tasks.common.text.encoder import TextEncoder
from haizen.tasks.common.text.instances import TEXTS, check_fields, text_in, texts_in
from haizen.tasks.compiling import TaskCompiler
from haizen.tasks.zero_shot.config import DEFAULT_TEMPLATE, ZeroShotConfig

_MAX_TEMPLATE_CHARACTERS = 10_000  # It is copied for each label.
_BRACES = re.compile(r"(\{\{|\}\}|\{0?\})")
_CLASSIFIED = TextClassifier.signature.schema
_SCHEMA = replace(
    _CLASSIFIED,
    outputs=(*_CLASSIFIED.outputs, COUNT_OUTPUT),
    parameters=(
        RequestParameter("top_k", "How many labels to return. By default all are", COUNT),
        RequestParameter(
            "multi_label",
            "Whether each label is scored on its own, so that the scores need not sum to 1",
            BOOLEAN | {"default": False},
        ),
        RequestParameter(
            "hypothesis_template",
            "The sentence that the text may entail, with {} in the label's place",
            STRING | {"default": DEFAULT_TEMPLATE},
        ),
        *(each for each in _CLASSIFIED.parameters if each.name != "top_k"),
    ),
    instance=object_of(text=STRING, labels=TEXTS, text_pair=STRING) | {"required": ["text", "labels"]},
)


class _Asked(NamedTuple):
    labels: list[str]
    are_independent: bool
    most: int


class ZeroShot(Task[ZeroShotConfig]):
    config_type = ZeroShotConfig
    signature = Signature("zero-shot", "text", "classes", schema=_SCHEMA)
    has_several_rows = ranks = True
    agreement = f"the same best label, and each label's own score within {SCORE_TOLERANCE}"

    def __init__(self, config: ZeroShotConfig, graph: Signature, folder: Path) -> None:
        super().__init__(config, graph, folder)
        self._encoder = TextEncoder(config.text, graph, folder)
        self._classifier = TextClassifier(config.classes, graph, self._encoder)
        self._read = LogitsReader(config.classes, graph)
        self.padding = self._encoder.padding
        self.facts = ModelFacts(config.text.max_tokens, config.classes.labels)
        self.companions = (self._classifier,)

    @staticmethod
    def compiler() -> TaskCompiler[Any]:
        from haizen.tasks.zero_shot.compiling import ZeroShotCompiler

        return ZeroShotCompiler()

    def prepare(self, instance: Any, parameters: Mapping[str, Any], notices: dict[str, str]) -> Prepared:
        if isinstance(instance, str) or "labels" not in instance:
            if "labels" in parameters or "candidate_labels" in parameters:
                raise BadInput('labels are no parameter; send the JSON {"text": "...", "labels": [...]}')
            return self._classifier.prepare(instance, parameters, notices)
        check_fields(instance, "text", "labels")
        if parameters.get("function_to_apply") is not None:
            raise BadInput("function_to_apply is for the model's own classes; with labels, use multi_label")
        text, labels = text_in(instance["text"], "text"), texts_in(instance["labels"], "labels")
        are_independent = is_on(parameters, "multi_label") or len(labels) == 1
        before, after = _template(parameters)
        pairs = [(text, before + label + after) for label in labels]
        # transformers' pipeline knows nothing of a prompt that sentence-transformers saved.
        feeds = self._encoder.encode_pairs(pairs, parameters, notices, "only_first", prefix="")
        return Prepared(
            feeds, _Asked(labels, are_independent, top_k(parameters, len(labels))), tokens_in(feeds)
        )

    def read(self, feeds: Tensors, outputs: Tensors) -> Tensors:
        return self._read(feeds, outputs)

    def present(self, numbers: Tensors, parameters: Mapping[str, Any], context: _Asked | None) -> Any:
        if context is None:
            return self._classifier.present(numbers, parameters, None)
        if not self.config.has_logits:
            raise BadInput("labels cannot be scored: the graph ends in an activation of its own")
        if not np.isfinite(numbers["logits"]).all():
            raise ModelError(NOT_FINITE)
        logits = self._odds(numbers) if context.are_independent else self._entailments(numbers)
        scores = activated(logits, "sigmoid" if context.are_independent else "softmax").tolist()
        best = np.argsort(-logits, kind="stable")[: context.most].tolist()
        return [{"label": context.labels[index], "index": index, "score": scores[index]} for index in best]

    def agrees(self, numbers: Tensors, reference: Tensors) -> bool:
        if not np.isfinite(numbers["logits"]).all():
            return False
        found, expected = self._entailments(numbers), self._entailments(reference)
        # One row may also be a text without labels, whose answer is the model's own best class.
        is_best_same = (
            found.argmax() == expected.argmax()
            if found[1:].size
            else self._classifier.agrees(numbers, reference)
        )
        return bool(is_best_same) and scores_are_close(self._odds(numbers), self._odds(reference), "sigmoid")

    def lead(self, numbers: Tensors, answer: Tensors) -> float:
        found, chosen = self._entailments(numbers), self._entailments(answer)
        best = top_lead(found, chosen) if found[1:].size else self._classifier.lead(numbers, answer)
        return float(np.minimum(best, score_lead(self._odds(numbers), self._odds(answer))))

    def scores(self, numbers: Tensors) -> Array:
        together = activated(self._entailments(numbers), "softmax")
        return np.concatenate([together, activated(self._odds(numbers), "sigmoid")])

    def input_features(self, feeds: Tensors) -> Features:
        return row_features(feeds)

    def prediction_features(self, numbers: Tensors) -> Features:
        own = numbers["logits"][: len(self.config.classes.labels)]  # These are the first row's.
        return ranking_features(self._odds(numbers)) | {"class": int(own.argmax())}

    def _entailments(self, numbers: Tensors) -> Array:
        return numbers["logits"][self.config.entailment :: len(self.config.classes.labels)]

    def _odds(self, numbers: Tensors) -> Array:
        """Returns each row's log-odds of entailment against contradiction.

        Like transformers, it takes the first class for contradiction, or the last if the first is entailment.
        """
        count = len(self.config.classes.labels)
        contradictions = numbers["logits"][0 if self.config.entailment else count - 1 :: count]
        return self._entailments(numbers) - contradictions


def _template(parameters: Mapping[str, Any]) -> tuple[str, str]:
    """Returns the text before the label and after it.

    `str.format` is never given the template, since its fields can read attributes and fill the memory.
    """
    if (given := parameters.get("hypothesis_template")) is None:
        given = DEFAULT_TEMPLATE
    template = text_in(given, "hypothesis_template")
    if len(template) > _MAX_TEMPLATE_CHARACTERS:
        raise BadInput(f"hypothesis_template may have {_MAX_TEMPLATE_CHARACTERS:,} characters at most")
    # As in a format string, a doubled brace stands for one.
    pieces = _BRACES.split(template)
    places = [position for position, piece in enumerate(pieces) if piece in ("{}", "{0}")]
    if len(places) != 1:
        raise BadInput(f"hypothesis_template must hold {{}} once, for the label; got {preview(template)}")
    texts = [piece[0] if piece in ("{{", "}}") else piece for piece in pieces]
    return "".join(texts[: places[0]]), "".join(texts[places[0] + 1 :])
