"""Recognise and compile a text classifier."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from msgspec.structs import replace

from haizen.artifacts.files import ModelFiles
from haizen.core.tensors import Array, Shapes, Tensors
from haizen.tasks.classify_text.config import ClassifyTextConfig
from haizen.tasks.common.classes.activation import fitted_to_the_graph, notes_on
from haizen.tasks.common.pairs.compiling import pair_library, text_cases
from haizen.tasks.common.pairs.recognition import described_task, sequence_classifier
from haizen.tasks.common.text.compiling import SENTENCES, TextCompiler
from haizen.tasks.common.text.text_config import TOKEN_HEADS, has_the_head, text_settings
from haizen.tasks.compiling import Loaded
from haizen.tasks.config_files import UnknownTask
from haizen.tasks.library import Library

_MAY_BE_A_RERANKER = (
    "Its files do not say what its one score means. A text is classified alone, even in a list, and "
    '{"query", "documents"} is reranked. If it is a reranker, give --task rerank.'
)


class ClassifyTextCompiler(TextCompiler[ClassifyTextConfig]):
    def recognise(self, files: ModelFiles, graph: onnx.GraphProto | None) -> ClassifyTextConfig | None:
        if task := described_task(files, graph):
            return self.recognise_as_named(files, graph) if task == "classify-text" else None
        if "modules.json" in files.names or has_the_head(files, *TOKEN_HEADS):
            return None
        text_settings(files)  # A tokenizer that cannot be reproduced is the first thing to report.
        raise UnknownTask(
            "it is no sequence classifier, and has no modules.json to say how to pool an embedding"
        )

    def recognise_as_named(self, files: ModelFiles, graph: onnx.GraphProto | None) -> ClassifyTextConfig:
        model = sequence_classifier(files, graph)
        return ClassifyTextConfig(model.text, model.classes, model.may_be_a_reranker and not files.spec.task)

    def library(
        self, config: ClassifyTextConfig, files: ModelFiles, loaded: Loaded
    ) -> Callable[[], Library] | None:
        return None if loaded.tokenizer is None else functools.partial(_library, config, loaded)

    def examples(self, config: ClassifyTextConfig, buckets: Sequence[Shapes]) -> Sequence[Any]:
        return [*super().examples(config, buckets), {"text": SENTENCES[0], "text_pair": SENTENCES[3]}]

    def with_answers(
        self, config: ClassifyTextConfig, model: onnx.ModelProto, answers: Sequence[Tensors]
    ) -> tuple[ClassifyTextConfig, list[str]]:
        classes = fitted_to_the_graph(config.classes, model, answers)
        notes = notes_on(config.classes, classes) + [_MAY_BE_A_RERANKER] * config.also_reranks
        return replace(config, classes=classes), notes


def _library(config: ClassifyTextConfig, loaded: Loaded) -> Library:
    text = config.text
    awkward, (too_long, is_answered) = text_cases(text, loaded.tokenizer)
    cases = [
        *((each, True) for each in awkward),
        (too_long, is_answered),
        ({"text": awkward[0], "text_pair": awkward[1]}, True),
        ({"text": awkward[0], "text_pair": too_long}, False),
    ]
    library = pair_library(
        text, loaded.tokenizer, "text", cases, lambda pair: [(text.prefix + pair["text"], pair["text_pair"])]
    )
    if loaded.model is None:
        return library
    import transformers

    pipeline = transformers.pipeline(
        "text-classification", loaded.model, tokenizer=loaded.tokenizer, device="cpu"
    )
    # The pipeline does not read the activation that sentence-transformers saved.
    options = {"function_to_apply": "sigmoid"} if config.classes.activation == "sigmoid" else {}

    def answer(given: Any) -> Array:
        given = (
            text.prefix + given if isinstance(given, str) else given | {"text": text.prefix + given["text"]}
        )
        (ranked,) = pipeline([given], top_k=None, truncation=True, max_length=text.max_tokens, **options)
        return np.array([each["score"] for each in ranked])

    return dataclasses.replace(library, answer=answer)
