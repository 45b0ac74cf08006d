"""A text, or a pair of texts, in and ranked labels out."""

from pathlib import Path
from typing import Any

from haizen.core.predictor import Signature
from haizen.core.task_schema import ModelFacts
from haizen.core.tensors import Tensors
from haizen.tasks.base import Task
from haizen.tasks.classify_text.config import ClassifyTextConfig
from haizen.tasks.common.features import Features, of_tokens
from haizen.tasks.common.pairs.classifying import TextClassifier
from haizen.tasks.common.pairs.ranking import Ranker
from haizen.tasks.common.pairs.rows import LogitsReader
from haizen.tasks.common.text.encoder import TextEncoder
from haizen.tasks.compiling import TaskCompiler


class ClassifyText(TextClassifier, Task[ClassifyTextConfig]):
    config_type = ClassifyTextConfig

    def __init__(self, config: ClassifyTextConfig, graph: Signature, folder: Path) -> None:
        encoder = TextEncoder(config.text, graph, folder)
        Task.__init__(self, config, graph, folder)
        TextClassifier.__init__(self, config.classes, graph, encoder)
        self._read = LogitsReader(config.classes, graph)
        self.padding = encoder.padding
        self.facts = ModelFacts(config.text.max_tokens, config.classes.labels)
        if config.also_reranks and self.padding:
            self.companions, self.has_several_rows = (Ranker(config.classes, encoder),), True

    @staticmethod
    def compiler() -> TaskCompiler[Any]:
        from haizen.tasks.classify_text.compiling import ClassifyTextCompiler

        return ClassifyTextCompiler()

    def read(self, feeds: Tensors, outputs: Tensors) -> Tensors:
        return self._read(feeds, outputs)

    def input_features(self, feeds: Tensors) -> Features:
        return of_tokens(feeds["input_ids"][0])
