"""Recognise and compile a text classifier."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import onnx
from msgspec.structs import replace

from haizen.artifacts.files import ModelFiles
from haizen.core.tensors import Array, Tensors
from haizen.tasks.classify_text.config import ClassifyTextConfig
from haizen.tasks.common.classes.activation import fitted_to_the_graph, notes_on
from haizen.tasks.common.classes.recognition import transformers_classes
from haizen.tasks.common.text.compiling import TextCompiler
from haizen.tasks.common.text.config import TextSettings
from haizen.tasks.common.text.library import text_library
from haizen.tasks.common.text.text_config import (
    TOKEN_HEADS,
    has_the_head,
    is_a_sequence_classifier,
    refuse_a_cross_encoder,
    text_settings,
)
from haizen.tasks.compiling import Loaded
from haizen.tasks.config_files import UnknownTask, read_config
from haizen.tasks.library import Library


class ClassifyTextCompiler(TextCompiler[ClassifyTextConfig]):
    def recognise(self, files: ModelFiles, graph: onnx.GraphProto | None) -> ClassifyTextConfig | None:
        if "modules.json" in files.names or has_the_head(files, *TOKEN_HEADS):
            return None
        refuse_a_cross_encoder(files)
        text = text_settings(files)
        if not is_a_sequence_classifier(files):
            raise UnknownTask(
                "it is no sequence classifier, and has no modules.json to say how to pool an embedding"
            )
        return ClassifyTextConfig(text, transformers_classes(read_config(files, "config.json")))

    def library(
        self, config: ClassifyTextConfig, files: ModelFiles, loaded: Loaded
    ) -> Callable[[], Library] | None:
        return None if loaded.tokenizer is None else functools.partial(_library, config.text, loaded)

    def with_answers(
        self, config: ClassifyTextConfig, model: onnx.ModelProto, answers: Sequence[Tensors]
    ) -> tuple[ClassifyTextConfig, list[str]]:
        classes = fitted_to_the_graph(config.classes, model, answers)
        return replace(config, classes=classes), notes_on(config.classes, classes)


def _library(text: TextSettings, loaded: Loaded) -> Library:
    if loaded.model is None:
        return text_library(text, loaded.tokenizer)
    import transformers

    pipeline = transformers.pipeline(
        "text-classification", loaded.model, tokenizer=loaded.tokenizer, device="cpu"
    )

    def answer(given: str) -> Array:
        (ranked,) = pipeline([given], top_k=None, truncation=True, max_length=text.max_tokens)
        return np.array([each["score"] for each in ranked])

    return text_library(text, loaded.tokenizer, answer=answer)
