"""Make the platforms' own module names importable in this process. They are never installed."""

import importlib.util
import sys
from importlib import metadata
from pathlib import Path

_HERE = Path(__file__).parent


def install_shims(has_a_bundle: bool = False) -> None:
    """Installs the `ts` and `rebel` shims. The vendor's `rebel` is preferred if it is installed, unless the
    model file is a haizen bundle, which it could not read.
    """
    platforms = ["torchserve", "rbln"] if has_a_bundle or not _has_the_vendors_rebel() else ["torchserve"]
    sys.path[:0] = [str(_HERE / platform / "shims") for platform in platforms]


def offer_greengrass() -> None:
    """Puts the Greengrass shims last on the path, so that a real `dlr`, which reads Neo's output, wins."""
    sys.path.append(str(_HERE / "greengrass" / "shims"))


def install_konduit() -> None:
    """Puts the Konduit shim first on the path, since the real SDK would start a JVM."""
    sys.path.insert(0, str(_HERE / "konduit" / "shims"))


def _has_the_vendors_rebel() -> bool:
    """The vendor's package is `rebel-compiler`. PyPI's `rebel` is an unrelated library of the same name."""
    if importlib.util.find_spec("rebel") is None:
        return False
    return _is_installed("rebel-compiler") or not _is_installed("rebel")


def _is_installed(name: str) -> bool:
    return any(True for _ in metadata.distributions(name=name))
