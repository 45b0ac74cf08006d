"""The settings that every task of a sequence classifier has."""

from typing import Self

from msgspec.structs import replace

from haizen.tasks.common.classes.config import Classes
from haizen.tasks.common.text.config import TextSettings
from haizen.tasks.config import TaskConfig


class SequenceClassifierConfig(TaskConfig, frozen=True):
    text: TextSettings
    classes: Classes

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.classes.labels

    def with_class_names(self, names: tuple[str, ...]) -> Self:
        return replace(self, classes=replace(self.classes, labels=names))

    @property
    def needs_the_references_answers(self) -> bool:
        return self.classes.graph_gives is None
