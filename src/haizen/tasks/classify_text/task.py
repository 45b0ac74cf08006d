"""Text in, ranked labels out."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from haizen.core.predictor import Signature
from haizen.core.tensors import Tensors
from haizen.tasks.base import Prepared, Task
from haizen.tasks.classify_text.config import ClassifyTextConfig
from haizen.tasks.common.classes.classifier import Classifier
from haizen.tasks.common.classes.config import CLASSIFIED
from haizen.tasks.common.features import Features, of_tokens
from haizen.tasks.common.text.encoder import TextEncoder
from haizen.tasks.compiling import TaskCompiler


class ClassifyText(Classifier, Task[ClassifyTextConfig]):
    config_type = ClassifyTextConfig
    signature = Signature("classify", "text", "classes", schema=CLASSIFIED)

    def __init__(self, config: ClassifyTextConfig, graph: Signature, folder: Path) -> None:
        Task.__init__(self, config, graph, folder)
        Classifier.__init__(self, config.classes, graph)
        self._encoder = TextEncoder(config.text, graph, folder)
        self.padding = self._encoder.padding

    @staticmethod
    def compiler() -> TaskCompiler[Any]:
        from haizen.tasks.classify_text.compiling import ClassifyTextCompiler

        return ClassifyTextCompiler()

    def prepare(self, instance: str, parameters: Mapping[str, Any], notices: dict[str, str]) -> Prepared:
        feeds = self._encoder.encode(instance, parameters, notices)
        return Prepared(feeds, tokens=feeds["input_ids"].size)

    def input_features(self, feeds: Tensors) -> Features:
        return of_tokens(feeds["input_ids"][0])
