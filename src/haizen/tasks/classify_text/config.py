"""A text classifier's settings."""

from haizen.tasks.common.classes.config import Classes
from haizen.tasks.common.text.config import TextSettings
from haizen.tasks.config import TaskConfig


class ClassifyTextConfig(TaskConfig, frozen=True, tag="classify-text"):
    text: TextSettings
    classes: Classes

    @property
    def needs_the_references_answers(self) -> bool:
        return self.classes.graph_gives is None
