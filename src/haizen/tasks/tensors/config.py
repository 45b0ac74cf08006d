"""A bare graph's settings."""

from msgspec import field

from haizen.core.settings import AgreeOn
from haizen.tasks.config import TaskConfig


class TensorsConfig(TaskConfig, frozen=True, tag="tensors"):
    # What a build of lower precision must keep of an output, along its last axis. Others keep their numbers.
    agree_on: dict[str, AgreeOn] = field(default_factory=dict)
