"""Recognise and compile an NLI model."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from msgspec.structs import replace

from haizen.artifacts.files import ModelFiles
from haizen.core.tensors import Array, Shapes, Tensors
from haizen.tasks.common.classes.activation import notes_on
from haizen.tasks.common.pairs.compiling import Pair, fitted_classes, pair_library, text_cases
from haizen.tasks.common.pairs.recognition import described_task, sequence_classifier
from haizen.tasks.common.text.compiling import SENTENCES, TextCompiler
from haizen.tasks.compiling import Loaded
from haizen.tasks.config_files import UnknownTask
from haizen.tasks.library import Library
from haizen.tasks.zero_shot.config import DEFAULT_TEMPLATE, ZeroShotConfig

_LABELS = ("travel", "good", "a bad film")
_LEAST_TOKENS_FOR_LABELS = 32
_ROUNDING = 1e-3
_NO_LOGITS = "The graph gives no logits, so it answers only with its own classes and takes no labels."


class ZeroShotCompiler(TextCompiler[ZeroShotConfig]):
    def recognise(self, files: ModelFiles, graph: onnx.GraphProto | None) -> ZeroShotConfig | None:
        is_ours = described_task(files, graph) == "zero-shot"
        return self.recognise_as_named(files, graph) if is_ours else None

    def recognise_as_named(self, files: ModelFiles, graph: onnx.GraphProto | None) -> ZeroShotConfig:
        model = sequence_classifier(files, graph)
        if model.entailment is None:
            raise UnknownTask("no class in its config.json's label2id is named entailment")
        if model.why_no_batches_of_pairs:
            raise UnknownTask(model.why_no_batches_of_pairs)
        return ZeroShotConfig(model.text, model.classes, model.entailment)

    def library(
        self, config: ZeroShotConfig, files: ModelFiles, loaded: Loaded
    ) -> Callable[[], Library] | None:
        return None if loaded.tokenizer is None else functools.partial(_library, config, loaded)

    def examples(self, config: ZeroShotConfig, buckets: Sequence[Shapes]) -> Sequence[Any]:
        # A model with very few positions may have no room for a hypothesis, but still classifies text.
        labelled = SENTENCES[:2] if config.text.max_tokens >= _LEAST_TOKENS_FOR_LABELS else ()
        return [*({"text": text, "labels": _LABELS} for text in labelled), *super().examples(config, buckets)]

    def with_answers(
        self, config: ZeroShotConfig, model: onnx.ModelProto, answers: Sequence[Tensors]
    ) -> tuple[ZeroShotConfig, list[str]]:
        classes = fitted_classes(config.classes, model, answers)
        rows = np.concatenate([each["logits"] for each in answers]).reshape(-1, len(classes.labels))
        are_logarithms = np.abs(np.logaddexp.reduce(rows, axis=1)).max() < _ROUNDING
        has_logits = classes.graph_gives == "logits" and not are_logarithms
        notes = notes_on(config.classes, classes) + [_NO_LOGITS] * (not has_logits)
        return replace(config, classes=classes, has_logits=has_logits), notes


def _pairs_of(instance: Any) -> list[Pair]:
    return [(instance["text"], DEFAULT_TEMPLATE.format(label)) for label in instance["labels"]]


def _library(config: ZeroShotConfig, loaded: Loaded) -> Library:
    awkward, (too_long, _) = text_cases(config.text, loaded.tokenizer)
    cases: list[tuple[Any, bool]] = [(text, False) for text in (*awkward, too_long)]
    if config.text.max_tokens >= _LEAST_TOKENS_FOR_LABELS:
        cases += [
            ({"text": "Not good", "labels": _LABELS}, True),
            ({"text": awkward[0], "labels": _LABELS[1:2]}, True),
            ({"text": too_long, "labels": _LABELS}, False),
        ]
    library = pair_library(config.text, loaded.tokenizer, "text", cases, _pairs_of, "only_first")
    if loaded.model is None:
        return library
    import transformers

    # The pipeline takes no limit, and would guess at a class that only id2label names.
    loaded.tokenizer.model_max_length = config.text.max_tokens
    if not any(name.lower().startswith("entail") for name in loaded.model.config.label2id or ()):
        loaded.model.config.label2id = {"entailment": config.entailment}
    pipeline = transformers.pipeline(
        "zero-shot-classification", loaded.model, tokenizer=loaded.tokenizer, device="cpu"
    )

    def answer(instance: Any) -> Array:
        return np.array(pipeline(instance["text"], candidate_labels=list(instance["labels"]))["scores"])

    return dataclasses.replace(library, answer=answer)
