"""What a task is."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from haizen.core.errors import SetupError
from haizen.core.predictor import Signature
from haizen.core.tensors import Tensors
from haizen.tasks.config import (
    ClassifyImageConfig,
    ClassifyTextConfig,
    DetectConfig,
    EmbedConfig,
    ImageToImageConfig,
    RowsConfig,
    TaskConfig,
)


class Task(Protocol):
    """Turns an instance into a graph's inputs, and its outputs into an answer. Thread-safe."""

    signature: Signature
    # Each input's filler, if the second axis is a sequence that may be padded.
    padding: Mapping[str, int] | None
    # What `agrees` asks for, in a few words for the report.
    agreement: str

    def prepare(self, instance: Any, notices: dict[str, str]) -> Tensors:
        """Raises a HaizenError for a bad instance."""
        ...

    def read(self, feeds: Tensors, outputs: Tensors) -> Tensors:
        """The numbers that the answer rests on, free of padding. Builds are compared on these."""
        ...

    def present(self, numbers: Tensors, parameters: Mapping[str, Any]) -> Any:
        """The answer: a JSON-like value, or named arrays for a task that gives tensors."""
        ...

    def agrees(self, numbers: Tensors, reference: Tensors) -> bool:
        """Whether a user would take the two for the same answer."""
        ...


def create_task(config: TaskConfig, graph: Signature, folder: Path) -> Task:
    """Imports are local so that a worker loads only its own task's libraries."""
    if isinstance(config, ClassifyImageConfig):
        from haizen.tasks.classify_image import ClassifyImage

        return ClassifyImage(config, graph)
    if isinstance(config, ClassifyTextConfig):
        from haizen.tasks.classify_text import ClassifyText

        return ClassifyText(config, graph, folder)
    if isinstance(config, DetectConfig):
        from haizen.tasks.detect import Detect

        return Detect(config)
    if isinstance(config, EmbedConfig):
        from haizen.tasks.embed import Embed

        return Embed(config, graph, folder)
    if isinstance(config, ImageToImageConfig):
        from haizen.tasks.image_to_image import ImageToImage

        return ImageToImage(config, graph)
    if isinstance(config, RowsConfig):
        raise SetupError(
            "this model takes rows, and has no bare graph to run; use haizen serve or haizen.load"
        )
    from haizen.tasks.tensors import BareTensors

    return BareTensors(graph, config.agree_on)
