"""What is fixed for the life of a server."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from haizen.core.model_spec import Autotune
from haizen.core.settings import Limits
from haizen.host.json_log import json_log
from haizen.host.log import to_standard_error


def _print_a_line(name: str, line: str) -> None:
    if not json_log():  # The JSON log has the line already.
        to_standard_error(f"[{name}] {line}")


@dataclass(frozen=True)
class ServerConfig:
    limits: Limits = field(default_factory=Limits)
    autotune: Autotune = field(default_factory=Autotune)  # For a model that has no settings of its own.
    worker_environment: Mapping[str, str] = field(default_factory=dict)
    niceness: int = 0  # Of the workers.
    names_versions: bool = False  # In a header of each reply, and in the metrics.
    main: str | None = None  # The endpoint that needs no name, even beside others.
    # These hear what a model's workers print, and what its predictor reports. Each takes its name first.
    on_line: Callable[[str, str], None] = _print_a_line
    on_report: Callable[[str, Any], None] = lambda name, content: None
