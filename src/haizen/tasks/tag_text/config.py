"""A token classifier's settings."""

from typing import Self

from msgspec.structs import replace

from haizen.tasks.common.text.token_scores import TokenHeadConfig


class TagTextConfig(TokenHeadConfig, frozen=True, kw_only=True, tag="tag-text"):
    labels: tuple[str, ...]

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.labels

    def with_class_names(self, names: tuple[str, ...]) -> Self:
        return replace(self, labels=names)
