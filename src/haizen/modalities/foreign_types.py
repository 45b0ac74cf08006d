"""Recognise the values of libraries that a model may not use, without importing them."""

import sys
from typing import Any


def is_instance_of(value: Any, module: str, name: str) -> bool:
    """Tests the value's class only if its library is already loaded, so that nothing is imported."""
    loaded = sys.modules.get(module)  # An entry of None blocks the import.
    return loaded is not None and isinstance(value, getattr(loaded, name))


def without_torch(value: Any) -> Any:
    return value.detach().cpu().numpy() if is_instance_of(value, "torch", "Tensor") else value
