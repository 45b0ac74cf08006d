"""A prediction's parameters in a URL."""

import json
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlencode

_AS_JSON = (int, float, list, tuple, dict, type(None))


def as_query(parameters: Mapping[str, Any]) -> str:
    """Encodes values as JSON. Python's own spelling would reach a model as text, and "False" is truthy."""
    return urlencode({k: json.dumps(v) if isinstance(v, _AS_JSON) else v for k, v in parameters.items()})
