"""Recognise and compile a reranker."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from msgspec.structs import replace

from haizen.artifacts.files import ModelFiles
from haizen.core.tensors import Array, Shapes, Tensors
from haizen.host.imports import import_lightly
from haizen.tasks.common.classes.activation import notes_on
from haizen.tasks.common.pairs.compiling import Pair, fitted_classes, pair_library, text_cases
from haizen.tasks.common.pairs.recognition import described_task, sequence_classifier
from haizen.tasks.common.text.compiling import SENTENCES, TextCompiler
from haizen.tasks.common.text.config import TextSettings
from haizen.tasks.common.text.library import LOCAL_ONLY
from haizen.tasks.compiling import Loaded
from haizen.tasks.config_files import UnknownTask, is_installed
from haizen.tasks.library import Library, scores_differ
from haizen.tasks.rerank.config import RerankConfig

_QUERIES = ("Why was the train late?", "invoice due date", "Is the hotel any good?")


class RerankCompiler(TextCompiler[RerankConfig]):
    def recognise(self, files: ModelFiles, graph: onnx.GraphProto | None) -> RerankConfig | None:
        is_ours = described_task(files, graph) == "rerank"
        return self.recognise_as_named(files, graph) if is_ours else None

    def recognise_as_named(self, files: ModelFiles, graph: onnx.GraphProto | None) -> RerankConfig:
        model = sequence_classifier(files, graph)
        if (count := len(model.classes.labels)) != 1:
            raise UnknownTask(
                f"it gives {count} scores, not one; classify-text gives them for a pair of texts"
            )
        if model.why_no_batches_of_pairs:
            raise UnknownTask(model.why_no_batches_of_pairs)
        return RerankConfig(model.text, replace(model.classes, activation="sigmoid"))

    def library(
        self, config: RerankConfig, files: ModelFiles, loaded: Loaded
    ) -> Callable[[], Library] | None:
        return None if loaded.tokenizer is None else functools.partial(_library, config.text, files, loaded)

    def examples(self, config: RerankConfig, buckets: Sequence[Shapes]) -> Sequence[Any]:
        return [
            *({"query": query, "documents": SENTENCES[:4]} for query in _QUERIES),
            {"query": _QUERIES[0], "documents": super().examples(config, buckets)[4:]},
            *({"query": "Yes", "documents": [text]} for text in SENTENCES[:2]),
        ]

    def with_answers(
        self, config: RerankConfig, model: onnx.ModelProto, answers: Sequence[Tensors]
    ) -> tuple[RerankConfig, list[str]]:
        classes = fitted_classes(config.classes, model, answers)
        return replace(config, classes=classes), notes_on(config.classes, classes)


def _library(text: TextSettings, files: ModelFiles, loaded: Loaded) -> Library:
    def pairs_of(instance: Any, prefix: str = text.prefix) -> list[Pair]:
        return [(prefix + instance["query"], document) for document in instance["documents"]]

    awkward, (too_long, is_answered) = text_cases(text, loaded.tokenizer)
    cases = [
        ({"query": awkward[0], "documents": [*awkward[1:], ""]}, True),
        ({"query": awkward[1], "documents": [too_long]}, is_answered),
        ({"query": too_long, "documents": awkward[:1]}, False),
    ]
    library = pair_library(text, loaded.tokenizer, "ranking", cases, pairs_of)
    if not (loaded.model is not None or loaded.has_weights) or not is_installed("sentence_transformers"):
        return library
    import_lightly("sentence_transformers")
    import sentence_transformers
    import torch

    encoder = sentence_transformers.CrossEncoder(str(files.root), device="cpu", **LOCAL_ONLY).float()
    # With no limit in its tokenizer's files, the library would run past the positions that a RoBERTa has.
    encoder.max_seq_length = min(encoder.max_seq_length or text.max_tokens, text.max_tokens)

    def answer(instance: Any) -> Array:
        return np.asarray(encoder.predict(pairs_of(instance, ""), activation_fn=torch.nn.Sigmoid()))

    return dataclasses.replace(library, name="sentence-transformers", answer=answer, answers_differ=_differ)


def _differ(ranked: Any, scores: Array) -> str | None:
    return scores_differ(sorted(ranked, key=lambda each: each["index"]), scores)
