"""How the lower layers find what a platform adds, without naming any."""

import pkgutil
from typing import Literal

_TABLE = "haizen.app.registry"


def plug(table: Literal["CODECS", "LAYOUTS", "PREPARERS", "FOLDER_CONFIGS"], name: str) -> str:
    """Its "module:name", which only the process that needs it imports."""
    found: str = pkgutil.resolve_name(f"{_TABLE}:{table}")[name]
    return found
