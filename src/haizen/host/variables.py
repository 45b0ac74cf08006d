"""Settings in environment variables."""

import os
from collections.abc import Mapping

from haizen.core.errors import SetupError


def whole_number(name: str, most: int, env: Mapping[str, str] = {}) -> int | None:
    """Returns a variable of `env` or the environment as a number from 1 to `most`, or None if unset."""
    if not (given := {**os.environ, **env}.get(name, "").strip()):
        return None
    if not (given.isascii() and given.isdigit() and len(given) < 10 and 0 < int(given) <= most):
        raise SetupError(f"{name} must be a whole number from 1 to {most}; got {given[:40]!r}")
    return int(given)
