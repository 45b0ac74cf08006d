"""An image embedding's settings."""

from typing import Literal

from haizen.tasks.common.images.config import PictureConfig


class EmbedImageConfig(PictureConfig, frozen=True, tag="embed-image"):
    output: str = ""  # The graph's output that is read. It and `dimensions` are found by running the graph.
    dimensions: int | None = None
    pooling: Literal["cls", "mean"] | None = None  # None if the output is pooled already.
    normalize: bool = False
