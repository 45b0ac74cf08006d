"""gRPC is an extra. Call `require_grpc` before importing anything that needs it."""

import importlib.util
import os

from haizen.core.errors import MissingExtra


def require_grpc(needed_for: str, *also: str) -> None:
    if not all(importlib.util.find_spec(name) for name in ("grpc", *also)):
        raise MissingExtra(needed_for, "grpc")
    os.environ.setdefault(
        "GRPC_ENABLE_FORK_SUPPORT", "0"
    )  # Workers exec at once, so they need no fork hooks, and gRPC's hooks can hang.
