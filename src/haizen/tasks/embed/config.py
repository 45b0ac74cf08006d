"""An embedding's settings."""

from haizen.core.settings import Pooling
from haizen.tasks.common.text.config import TextSettings
from haizen.tasks.config import TaskConfig


class EmbedConfig(TaskConfig, frozen=True, tag="embed"):
    text: TextSettings
    pooling: tuple[Pooling, ...]
    normalize: bool
    dimensions: int | None = None  # The vector is truncated to this length after it is normalised.
