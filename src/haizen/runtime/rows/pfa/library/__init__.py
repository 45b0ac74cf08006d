"""The functions of PFA's library that haizen supports. Each module defines its own on import."""

from haizen.core.errors import SetupError
from haizen.runtime.rows.pfa.library import (  # noqa: F401
    arrays,
    casts,
    core,
    distances,
    maps,
    mathematics,
    regressions,
    strings,
    trees,
)
from haizen.runtime.rows.pfa.library.signatures import LIBRARY, Signature


def signatures_of(name: str) -> list[Signature]:
    if name not in LIBRARY:
        raise SetupError(f"haizen does not support the PFA function {name[:80]}")
    return LIBRARY[name]
