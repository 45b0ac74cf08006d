"""Inputs with the reference's answers, and the .npz file that holds them."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from haizen.core.tensors import Tensors
from haizen.modalities.tensor.numpy_files import write_npz

_PARTS = ("feeds", "expected", "truth")


@dataclass(frozen=True)
class Check:
    feeds: Tensors
    # The reference's numbers for these feeds. None means that it refuses them, and so must a build.
    expected: Tensors | None
    # For a user's sample: the reference's numbers after the exact pre-processing.
    truth: Tensors | None = None

    @property
    def is_sample(self) -> bool:
        return self.truth is not None


def write_checks(path: Path, checks: Sequence[Check]) -> None:
    arrays: Tensors = {}
    index = []
    for check in checks:
        entry: dict[str, dict[str, str]] = {}
        for part in _PARTS:
            if (tensors := getattr(check, part)) is not None:
                entry[part] = {name: str(len(arrays) + offset) for offset, name in enumerate(tensors)}
                arrays.update({entry[part][name]: array for name, array in tensors.items()})
        index.append(entry)
    path.write_bytes(write_npz({"index": np.array(json.dumps(index)), **arrays}))


def read_checks(path: Path) -> list[Check]:
    return list(each_check(path))


def each_check(path: Path) -> Iterator[Check]:
    with np.load(path, allow_pickle=False) as file:

        def tensors(keys: dict[str, str]) -> Tensors:
            arrays = {name: file[key] for name, key in keys.items()}
            return {name: a.astype(object) if a.dtype.kind in "US" else a for name, a in arrays.items()}

        for entry in json.loads(str(file["index"])):
            yield Check(
                tensors(entry["feeds"]), *(tensors(entry[p]) if p in entry else None for p in _PARTS[1:])
            )
