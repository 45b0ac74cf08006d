"""SageMaker's environment variables."""

import os
from collections.abc import Mapping
from pathlib import Path

from haizen.host.variables import whole_number


def base_folder() -> Path:
    return Path(os.environ.get("SAGEMAKER_BASE_DIR") or "/opt/ml")


def is_multi_model() -> bool:
    return os.environ.get("SAGEMAKER_MULTI_MODEL", "").lower() == "true"


def count(name: str, most: int, env: Mapping[str, str] = {}) -> int | None:
    return whole_number(f"SAGEMAKER_{name}", most, env)
