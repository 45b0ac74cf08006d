"""The temporary files in a bundle's folder while its builds are being evaluated."""

import shutil
from collections.abc import Iterable
from pathlib import Path

from haizen.runtime.bundles.manifest import Build, Candidate

ALL_CHECKS_FILE = "all-checks.npz"  # This file holds the user's samples, so it must be deleted.


def folder_of(build: Build, folder: Path) -> Path:
    return folder / "builds" / f"{build.engine}-{build.precision}"


def clear_after_evaluation(folder: Path, candidates: Iterable[Candidate]) -> None:
    (folder / ALL_CHECKS_FILE).unlink()
    for candidate in candidates:
        if candidate.outcome == "failed":
            shutil.rmtree(folder_of(candidate.build, folder), ignore_errors=True)
