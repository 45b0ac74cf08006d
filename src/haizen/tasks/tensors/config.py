"""A bare graph's settings."""

from msgspec import field

from haizen.core.settings import AgreeOn
from haizen.tasks.config import TaskConfig


class TensorsConfig(TaskConfig, frozen=True, tag="tensors"):
    # For each output, what a reduced build must preserve along its last axis. An output that is not listed
    # must keep its numbers.
    agree_on: dict[str, AgreeOn] = field(default_factory=dict)
