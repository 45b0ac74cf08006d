"""An embedding's settings."""

from typing import Literal

from haizen.tasks.common.text.config import TextSettings
from haizen.tasks.config import TaskConfig

Pooling = Literal["mean", "cls", "max", "last", "mean_sqrt"]


class EmbedConfig(TaskConfig, frozen=True, tag="embed"):
    text: TextSettings
    pooling: tuple[Pooling, ...]
    normalize: bool
    dimensions: int | None = None  # The vector is truncated to this length after it is normalised.
