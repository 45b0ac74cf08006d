"""A text with a mask in, the likeliest tokens for it out."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tokenizers import models

from haizen.core.errors import BadInput, ModelError, SetupError
from haizen.core.predictor import Signature
from haizen.core.task_schema import (
    COUNT,
    INTEGER,
    NUMBER,
    STRING,
    ModelFacts,
    RequestParameter,
    TaskSchema,
    array_of,
    object_of,
    strings,
)
from haizen.core.tensors import Array, Tensors, TensorSpec
from haizen.serialization.text import preview
from haizen.tasks.base import Prepared, Task
from haizen.tasks.common.classes.config import DEFAULT_TOP_K, scores_output
from haizen.tasks.common.classes.leads import top_lead
from haizen.tasks.common.classes.scores import checked_softmax
from haizen.tasks.common.features import Features
from haizen.tasks.common.parameters import list_of_texts, top_k_up_to
from haizen.tasks.common.text.token_scores import features_of_windows
from haizen.tasks.common.text.truncation import TRUNCATION_PARAMETERS, truncation
from haizen.tasks.common.text.windows import MAX_CHARACTERS, WindowEncoder
from haizen.tasks.compiling import TaskCompiler
from haizen.tasks.fill_mask.comparator import PeakComparator
from haizen.tasks.fill_mask.config import MASK_INPUT, FillMaskConfig

_MOST_TOKENS = 1000  # Each comes with a copy of the whole text.
# Only this many characters for each of the model's tokens are read on either side of the mask.
_CHARACTERS_A_TOKEN = 50
# transformers removes these spaces from decoded text if the tokenizer's config says so.
_LOOSE = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
_PEAKS = PeakComparator()

TOKENS = TaskSchema(
    array_of(object_of(label=STRING, score=NUMBER, token=INTEGER, sequence=STRING)),
    (
        strings("label", 2),
        TensorSpec("score", "float32", (None, None)),
        TensorSpec("token", "int64", (None, None)),
        strings("sequence", 2),
    ),
    (
        RequestParameter(
            "top_k",
            "How many tokens to return",
            COUNT | {"maximum": _MOST_TOKENS, "default": DEFAULT_TOP_K},
        ),
        RequestParameter("targets", "The only tokens to rank", array_of(STRING)),
        *TRUNCATION_PARAMETERS,
    ),
)


class _Blank(NamedTuple):
    ids: list[int]
    top_k: int
    targets: Array | None


class FillMask(Task[FillMaskConfig]):
    config_type = FillMaskConfig
    signature = Signature("fill-mask", "text", "tokens", schema=TOKENS)
    agreement = "the same best token"
    comparator = _PEAKS
    ranks = True

    def __init__(self, config: FillMaskConfig, graph: Signature, folder: Path) -> None:
        super().__init__(config, graph, folder)
        self._encoder = WindowEncoder(config.text, graph, folder)
        self._tokenizer = self._encoder.tokenizer
        self._output = scores_output([spec.name for spec in graph.outputs])
        self.padding = {MASK_INPUT: 0, **(self._encoder.padding or {})}
        self.facts = ModelFacts(config.text.max_tokens)
        self._cleans_up = config.cleans_up_spaces and not isinstance(self._tokenizer.model, models.BPE)
        mask = self._tokenizer.token_to_id(config.mask_token)
        if mask is None or mask not in self._encoder.tokenize(config.mask_token).encoding.ids:
            raise SetupError(f"its tokenizer does not read {config.mask_token} as the token of that name")
        self._mask = mask

    @staticmethod
    def compiler() -> TaskCompiler[Any]:
        from haizen.tasks.fill_mask.compiling import FillMaskCompiler

        return FillMaskCompiler()

    def prepare(self, instance: str, parameters: Mapping[str, Any], notices: dict[str, str]) -> Prepared:
        count, rule = top_k_up_to(parameters, DEFAULT_TOP_K, _MOST_TOKENS), truncation(parameters)
        targets, limit = self._targets(parameters, notices), self.config.text.max_tokens
        self._check_masks(instance.count(self.config.mask_token))
        at = instance.index(self.config.mask_token)
        reach = min(_CHARACTERS_A_TOKEN * limit, MAX_CHARACTERS // 2)
        near = instance[max(at - reach, 0) : at + reach]
        tokenized = self._encoder.tokenize(near)
        ids, room = tokenized.encoding.ids, limit - tokenized.frame_size
        self._check_masks(ids.count(self._mask))
        if len(ids) > room or len(near) < len(instance):
            rule.report("the text", limit, notices)
        window = _window(len(ids), ids.index(self._mask), room, rule.keeps_the_end)
        feeds = self._encoder.window_feeds(tokenized, [window])
        if self.config.scores_only_the_mask:
            feeds[MASK_INPUT] = (feeds["input_ids"] == self._mask).astype(np.float32)
        return Prepared(
            feeds, _Blank(feeds["input_ids"][0].tolist(), count, targets), feeds["input_ids"].size
        )

    def _check_masks(self, count: int) -> None:
        token = self.config.mask_token
        if not count:
            raise BadInput(f"the text has no {token}, which is this model's mark for the token to fill in")
        if count > 1:
            raise BadInput(
                f"the text has {token} {count} times, and one is filled at a time; send a text for each"
            )

    def _targets(self, parameters: Mapping[str, Any], notices: dict[str, str]) -> Array | None:
        targets = list_of_texts(parameters, "targets")
        if targets is None:
            return None
        if not 0 < len(targets) <= _MOST_TOKENS:
            raise BadInput(f"targets must have from 1 to {_MOST_TOKENS} words; got {len(targets)}")
        found = []
        for target in targets:
            token = self._tokenizer.token_to_id(target)
            ids = (
                self._tokenizer.encode(target[:200], add_special_tokens=False).ids
                if token is None
                else [token]
            )
            if not ids or ids[0] >= self.config.vocabulary_size:
                raise BadInput(f"the target {preview(target)} is not in the model's vocabulary")
            if len(ids) > 1:  # The pipeline does the same, with a warning.
                notices["targets"] = "cut to their first token"
            found.append(ids[0])
        return np.unique(found)

    def read(self, feeds: Tensors, outputs: Tensors) -> Tensors:
        logits = outputs[self._output]
        if logits.shape[2:] != (self.config.vocabulary_size,):
            raise ModelError(f"expected a score for each token of the vocabulary; got {list(logits.shape)}")
        # The model as it was imported has a row for every token.
        position = (feeds["input_ids"][0] == self._mask).argmax() if logits.shape[1] > 1 else 0
        return {"logits": self.config.logits_of(logits[0, position])}

    def present(
        self, numbers: Tensors, parameters: Mapping[str, Any], context: _Blank
    ) -> list[dict[str, Any]]:
        scores = checked_softmax(numbers["logits"])
        tokens = np.arange(len(scores)) if context.targets is None else context.targets
        count = min(context.top_k, len(tokens))
        best = np.sort(tokens[scores[tokens].argpartition(-count)[-count:]])
        return [
            {
                "label": self._decoded([token], skips_special=False),
                "score": float(scores[token]),
                "token": token,
                "sequence": self._decoded([token if each == self._mask else each for each in context.ids]),
            }
            for token in best[np.argsort(-scores[best], kind="stable")].tolist()
        ]

    def _decoded(self, ids: list[int], skips_special: bool = True) -> str:
        text: str = self._tokenizer.decode(ids, skip_special_tokens=skips_special)
        for loose in _LOOSE if self._cleans_up else ():
            text = text.replace(loose, loose.strip())
        return text

    def agrees(self, numbers: Tensors, reference: Tensors) -> bool:
        (token, margin), (expected, _) = map(_PEAKS.best, (numbers, reference))
        return token == expected and bool(np.isfinite(margin))

    def lead(self, numbers: Tensors, answer: Tensors) -> float:
        if "logits" in numbers and "logits" in answer:
            return top_lead(numbers["logits"], answer["logits"])
        peaks, chosen = _PEAKS.kept(numbers), _PEAKS.kept(answer)
        return float(np.min([top_lead(peaks[name], chosen[name]) for name in ("rows", "columns")]))

    def scores(self, numbers: Tensors) -> Array:
        peaks = _PEAKS.kept(numbers)
        return np.asarray(np.exp(np.concatenate([peaks["rows"], peaks["columns"]]) - peaks["total"]))

    def input_features(self, feeds: Tensors) -> Features:
        return features_of_windows(feeds)

    def prediction_features(self, numbers: Tensors) -> Features:
        """The best token is no category, since few would be seen twice. Its id shows how rare it is."""
        token, margin = _PEAKS.best(numbers)
        return {"rarity": float(np.log1p(token)), "margin": margin}


def _window(count: int, mask: int, room: int, keeps_the_end: bool) -> range:
    """Returns the tokens to keep: one end of the text, or those around the mask if that end lacks it."""
    last_start = max(count - room, 0)
    start = last_start if keeps_the_end else 0
    if not start <= mask < start + room:
        start = min(max(mask - room // 2, 0), last_start)
    return range(start, min(start + room, count))
