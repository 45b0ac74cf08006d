"""A semantic segmenter's settings."""

from typing import Self

from msgspec.structs import replace

from haizen.tasks.common.images.config import PictureConfig


class SegmentConfig(PictureConfig, frozen=True, tag="segment"):
    """A picture is never cropped. If `image.resize` is a shorter side, the picture keeps its proportions."""

    labels: tuple[str, ...] = ()
    output: str = ""  # The graph's output that holds the scores, in the layout of its input.
    # This is set for a graph with one channel. A pixel above it is of class 1, and any other of class 0.
    threshold: float | None = None

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.labels

    def with_class_names(self, names: tuple[str, ...]) -> Self:
        return replace(self, labels=names)

    @property
    def input_shape(self) -> tuple[int, ...] | None:
        return None if isinstance(self.image.resize, int) else self.image.graph_shape
