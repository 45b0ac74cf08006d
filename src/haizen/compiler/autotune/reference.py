"""The reference of an int8 compile, which takes what is already known in place of running again."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from haizen.compiler.autotune.sample import answer_file
from haizen.compiler.checking.reference import Reference
from haizen.compiler.checking.samples import Sample
from haizen.core.tensors import Tensors
from haizen.modalities.tensor.numpy_files import write_npz
from haizen.runtime.bundles.checks import Check, read_checks
from haizen.runtime.bundles.manifest import CHECKS_FILE, Model
from haizen.tasks.base import Task


class LiveReference(Reference):
    def __init__(
        self, folder: Path, model: Model, task: Task[Any], samples: Path, source: Path | None
    ) -> None:
        """`source` is the bundle being served, if this release found that the same graph keeps rows apart."""
        super().__init__(folder, model, task)
        self._samples, self._is_bare = samples, task.signature.takes == "tensors"
        stored = read_checks(source / CHECKS_FILE) if source else []
        self._probes = [check for check in stored if not check.is_sample]

    def probe_checks(self, integer_inputs: Collection[str]) -> list[Check]:
        return (self._is_bare and self._probes) or super().probe_checks(integer_inputs)

    def sample_check(self, sample: Sample) -> Check:
        """Takes the answer that float32 gave the sample's client, where the worker kept it."""
        if self._is_bare:
            feeds = {spec.name: sample.feeds[spec.name] for spec in self._model.graph.inputs}
            if (file := answer_file(self._samples, write_npz(feeds))).exists():
                with np.load(file) as arrays:
                    answer = dict(arrays)
                return Check(sample.feeds, answer, answer)
        return super().sample_check(sample)

    def why_rows_are_not_joined(self, checks: Sequence[Check]) -> str | None:
        """The serving bundle's verdict stands, unless a sample has a shape that it never saw."""
        if {_shapes_of(check.feeds) for check in checks} <= {_shapes_of(each.feeds) for each in self._probes}:
            return None
        return super().why_rows_are_not_joined(checks)


def _shapes_of(feeds: Tensors) -> frozenset[tuple[str, tuple[int, ...]]]:
    return frozenset((name, array.shape) for name, array in feeds.items())
