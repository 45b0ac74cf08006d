"""haizen serves a model, compiled for this machine, and checks that its answers hold.

The public Python API is what `__all__` names. Everything else is internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

from haizen.app import registry as _registry  # noqa: F401  It fills the tables in which every layer looks up its parts.
from haizen.core.errors import BadInput, HaizenError
from haizen.core.version import __version__

if TYPE_CHECKING:
    from haizen.client.client import Client
    from haizen.runtime.pipelines.builder import Pipeline
    from haizen.runtime.python.load import Model, load
    from haizen.runtime.python.options import options

__all__ = ["BadInput", "Client", "HaizenError", "Model", "Pipeline", "__version__", "load", "options"]

# Every process of the server imports this package, and few of them need these.
_LAZY = {
    "Client": "client.client",
    "Model": "runtime.python.load",
    "Pipeline": "runtime.pipelines.builder",
    "load": "runtime.python.load",
    "options": "runtime.python.options",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'haizen' has no attribute {name!r}")
    return getattr(importlib.import_module(f"haizen.{_LAZY[name]}"), name)
