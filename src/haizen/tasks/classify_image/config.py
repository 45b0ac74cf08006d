"""An image classifier's settings."""

from typing import Self

from msgspec.structs import replace

from haizen.tasks.common.classes.config import Classes
from haizen.tasks.common.images.config import ImageSettings
from haizen.tasks.config import TaskConfig


class ClassifyImageConfig(TaskConfig, frozen=True, tag="classify-image"):
    has_a_fast_decoder = True

    image: ImageSettings
    classes: Classes
    planes: bool = True  # True for [N, 3, H, W], and False for [N, H, W, 3].

    def with_exact_decoding(self) -> Self:
        return replace(self, image=replace(self.image, fast=False))

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.classes.labels

    def with_class_names(self, names: tuple[str, ...]) -> Self:
        return replace(self, classes=replace(self.classes, labels=names))

    @property
    def input_shape(self) -> tuple[int, ...]:
        return (1, 3, *self.image.crop) if self.planes else (1, *self.image.crop, 3)

    @property
    def needs_the_references_answers(self) -> bool:
        return self.classes.graph_gives is None
