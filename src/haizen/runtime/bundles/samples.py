"""The user's samples inside a bundle.

Anyone with the bundle can read them back, so they are left out of an exported bundle unless the user asks to
keep them.
"""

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
    """Returns the report's note on how many samples the bundle holds for checking itself."""
    if not count:
        return _LEFT_OUT
    return f"{_HOLDS.format(count)}, pre-processed, to check itself on another kind of CPU."


def without_samples(folder: Path, manifest: Manifest, checks_file: Path) -> Manifest:
    """Writes the bundle's checks to `checks_file` without the samples, and returns a matching manifest.

    If the bundle holds no samples, nothing is written.
    """
    checks = read_checks(folder / CHECKS_FILE)
    if not (count := sum(check.is_sample for check in checks)):
        return manifest
    write_checks(checks_file, [check for check in checks if not check.is_sample])
    notes = tuple(
        _LEFT_OUT if note.startswith(_HOLDS.format(count)) else note for note in manifest.plan.notes
    )
    files = manifest.files | {CHECKS_FILE: sha256_of(checks_file)}
    return replace(manifest, plan=replace(manifest.plan, notes=notes), files=files)
