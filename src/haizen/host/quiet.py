"""Keep dependencies from sending telemetry, and from printing among haizen's own messages."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager


def disable_telemetry() -> None:
    """Call before importing an engine, a hub client or MLflow."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    # OpenVINO and NNCF use their own silent stubs when this import fails.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]


def debugging() -> bool:
    return bool(os.environ.get("HAIZEN_DEBUG"))


@contextmanager
def silenced() -> Iterator[None]:
    """Drop all that this process prints, native code included, unless HAIZEN_DEBUG is set."""
    if debugging():
        yield
        return
    saved = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    sink = os.open(os.devnull, os.O_WRONLY)
    try:
        for descriptor in saved:
            os.dup2(sink, descriptor)
        yield
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        for descriptor, original in saved.items():
            os.dup2(original, descriptor)
            os.close(original)
        os.close(sink)
