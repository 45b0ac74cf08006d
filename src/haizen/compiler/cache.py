"""Keep what the compiler makes, so that the next start reuses it."""

from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec

from haizen.compiler.importers.base import Recipe
from haizen.core.model_spec import BUNDLE_KEYS, ModelSpec
from haizen.core.tensors import Shapes
from haizen.core.version import __version__
from haizen.host import cpu
from haizen.host.files import (
    cache_folder,
    cache_key,
    lock_for,
    new_file,
    new_folder,
    remove_abandoned,
    sha256_of,
)
from haizen.host.progress import Progress, report
from haizen.runtime.bundles import manifest as bundle
from haizen.runtime.bundles.manifest import Machine, Manifest, Plan
from haizen.tasks.base import TASKS

# These settings name files whose contents are already in a build's key, so their paths are left out of it.
_READ_ALREADY = ("samples", "input_shapes", "preprocess", "labels")


def cached_bundle(kind: str, key: str, make: Callable[[Path], object]) -> tuple[Path, bool]:
    """Returns a bundle's folder, and whether it is new. Of several processes, only one calls `make`."""
    folder = cache_folder(kind) / key
    remove_abandoned(folder.parent)
    with lock_for(folder):
        if is_new := not bundle.is_intact(folder):
            report(Progress("compiling"))
            with new_folder(folder) as partial:
                make(partial)
    return folder, is_new


def key_of_a_build(recipe: Recipe, spec: ModelSpec, shapes: Sequence[Shapes], samples: Sequence[Path]) -> str:
    return cache_key(
        __version__,
        Machine.here(),
        [TASKS.reference(name) for name in TASKS.names()],  # Another package's task may recognise the files.
        TASKS.package_versions(),
        [(path.suffix, sha256_of(path)) for path in (*recipe.files, *samples)],
        shapes,
        *recipe.depends_on,
        *["quick"] * cpu.is_timing_quick(),
        spec.changed(keep_samples=spec.keep_samples is not False).without(_READ_ALREADY).given(BUNDLE_KEYS),
    )


def plan_for_here(folder: Path, manifest: Manifest, min_agreement: float | None) -> tuple[Plan, bool]:
    """Returns the plan on which a stored bundle runs on this machine, and whether it is new."""
    # A build that lost must hold too, since it serves if the chosen one fails its check as it loads.
    held = tuple(each.held_to(min_agreement) for each in manifest.plan.candidates)
    is_still_chosen = any(each.outcome == "chosen" for each in held)
    if (manifest.haizen, manifest.plan.machine) == (__version__, Machine.here()) and is_still_chosen:
        return msgspec.structs.replace(manifest.plan, candidates=held), False
    key = cache_key(__version__, folder.name, Machine.here(), min_agreement, cpu.is_timing_quick())
    path = cache_folder("plans") / f"{key}.json"
    with lock_for(path):
        is_new = not path.exists()
        if is_new:
            from haizen.compiler.selection.recheck import recheck

            with new_file(path) as partial:
                partial.write_bytes(msgspec.json.encode(recheck(folder, manifest, min_agreement)))
    return msgspec.json.decode(path.read_bytes(), type=Plan), is_new
