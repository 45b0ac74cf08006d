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
    # These apply wherever a model has no setting of its own.
    autotune: Autotune = field(default_factory=Autotune)
    worker_environment: Mapping[str, str] = field(default_factory=dict)
    niceness: int = 0  # The niceness that the workers run at.
    names_versions: bool = False  # Whether each reply's headers and the metrics name the version.
    main: str | None = None  # The endpoint that answers a request with no name, even if there are others.
    # These callbacks get what a model's workers print and what its predictor reports, after the model's name.
    on_line: Callable[[str, str], None] = _print_a_line
    on_report: Callable[[str, Any], None] = lambda name, content: None
