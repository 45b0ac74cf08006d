"""Text in, ranked labels out."""

from collections.abc import Mapping
from pathlib import Path

from haizen.core.predictor import Signature
from haizen.core.tensors import Tensors
from haizen.tasks.classify import Classifier
from haizen.tasks.config import ClassifyTextConfig
from haizen.tasks.text import TextEncoder


class ClassifyText(Classifier):
    signature = Signature("classify", "text", "classes")

    def __init__(self, config: ClassifyTextConfig, graph: Signature, folder: Path) -> None:
        super().__init__(config.classes, graph)
        self._encoder = TextEncoder(config.text, graph, folder)
        self.padding: Mapping[str, int] | None = self._encoder.padding

    def prepare(self, instance: str, notices: dict[str, str]) -> Tensors:
        return self._encoder.encode(instance, notices)
