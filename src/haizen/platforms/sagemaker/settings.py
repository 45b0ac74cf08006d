"""SageMaker's environment variables."""

import os
from collections.abc import Mapping
from pathlib import Path

from haizen.core.errors import SetupError


def base_folder() -> Path:
    return Path(os.environ.get("SAGEMAKER_BASE_DIR") or "/opt/ml")


def is_multi_model() -> bool:
    return os.environ.get("SAGEMAKER_MULTI_MODEL", "").lower() == "true"


def count(name: str, most: int, env: Mapping[str, str] = {}) -> int | None:
    """SAGEMAKER_`name`, if it is set in `env` or for the server."""
    if not (given := {**os.environ, **env}.get(f"SAGEMAKER_{name}", "").strip()):
        return None
    if not (given.isascii() and given.isdigit() and len(given) < 10 and 0 < int(given) <= most):
        raise SetupError(f"SAGEMAKER_{name} must be a whole number from 1 to {most}; got {given[:40]!r}")
    return int(given)
