"""The last step of making a bundle's folder."""

from collections.abc import Iterable
from pathlib import Path

from haizen.core.version import __version__
from haizen.runtime.bundles.manifest import (
    Candidate,
    Machine,
    Manifest,
    Model,
    Plan,
    checksums,
    write_manifest,
)


def seal(
    folder: Path,
    form: int,
    model: Model,
    candidates: Iterable[Candidate],
    notes: Iterable[str],
    agreement: str,
    target: str = "",
) -> None:
    """Writes the manifest, with every file's checksum, so no file may change afterwards."""
    plan = Plan(Machine.here(), tuple(candidates), tuple(notes))
    write_manifest(folder, Manifest(form, __version__, model, plan, agreement, checksums(folder), target))
