"""The user's samples that a bundle holds. They can be read back, so they leave the cache only on request."""

from pathlib import Path

from msgspec.structs import replace

from haizen.host.files import sha256_of
from haizen.runtime.bundles.checks import read_checks, write_checks
from haizen.runtime.bundles.manifest import CHECKS_FILE, Manifest

_HOLDS = "The bundle holds {} of your samples"
_LEFT_OUT = (
    "The bundle holds none of your samples, so another kind of CPU runs float32. With --keep-samples it "
    "holds some, and can check int8 and bfloat16 there."
)


def note_on_samples(count: int) -> str:
    """For the report of a bundle that would check itself on samples, and holds this many."""
    if not count:
        return _LEFT_OUT
    return f"{_HOLDS.format(count)}, pre-processed, to check itself on another kind of CPU."


def without_samples(folder: Path, manifest: Manifest, checks_file: Path) -> Manifest:
    """The manifest for a copy of the bundle whose checks are those that this writes to `checks_file`."""
    checks = read_checks(folder / CHECKS_FILE)
    if not (count := sum(check.is_sample for check in checks)):
        return manifest
    write_checks(checks_file, [check for check in checks if not check.is_sample])
    notes = tuple(
        _LEFT_OUT if note.startswith(_HOLDS.format(count)) else note for note in manifest.plan.notes
    )
    files = manifest.files | {CHECKS_FILE: sha256_of(checks_file)}
    return replace(manifest, plan=replace(manifest.plan, notes=notes), files=files)
