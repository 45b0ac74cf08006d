"""Put a build together with its task. The compiler checks and times exactly what the server runs."""

import copy
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from haizen.core.predictor import Signature
from haizen.core.tensors import Tensors
from haizen.runtime.bundles.manifest import SOURCE_FOLDER, Build, Layout, Model
from haizen.runtime.engines.base import Loader, Unsuited, installed_engines, variants_of
from haizen.runtime.engines.batching import Batcher
from haizen.runtime.engines.litert import LiteRt
from haizen.runtime.engines.packing import Packer
from haizen.runtime.engines.runner import Runner, SessionCheck
from haizen.runtime.engines.tensorflow import TensorFlow
from haizen.runtime.engines.wired import Wired
from haizen.tasks.base import Task

_REFERENCES: dict[str, Callable[[Signature], Loader]] = {"tensorflow": TensorFlow, "litert": LiteRt}


def _loader(folder: Path, build: Build, signature: Signature) -> Loader:
    if build.engine in _REFERENCES:
        return _REFERENCES[build.engine](signature)
    if build.variant:
        return variants_of(build.engine)[build.variant]
    engine = installed_engines()[build.engine]
    return Wired(engine, build.wiring, signature, folder, folder / SOURCE_FOLDER) if build.wiring else engine


class LoadedBuild:
    """One build of a graph, ready to run for a task.

    Sessions load on first use. `spare` is the fallback build, which answers the inputs for which this one
    raises Unsuited.
    """

    def __init__(
        self,
        folder: Path,
        build: Build,
        layout: Layout,
        cores: int,
        task: Task[Any],
        spare: "LoadedBuild | None" = None,
        check: SessionCheck | None = None,
    ) -> None:
        self.task, self._spare, self._mixes_rows = task, spare, build.mixes_rows
        self.runner = Runner(
            _loader(folder, build, task.signature),
            folder / build.graph,
            "reference" if build.precision == "float64" else build.precision,
            cores=cores,
            lanes=layout.lanes,
            wide=layout.wide,
            buckets=layout.buckets,
            check=check,
        )
        self.packs = build.packs and task.padding is not None
        self.batcher = self._batcher(layout.max_batch, layout.run_tokens)

    def _batcher(self, max_batch: int, run_tokens: int) -> Batcher:
        padding, splits = self.task.padding, self.task.has_several_rows
        if self.packs and padding and run_tokens:
            return Packer(self.runner, max_batch, padding, splits, run_tokens)
        return Batcher(self.runner, max_batch, padding, self._mixes_rows, splits)

    def with_max_batch(self, max_batch: int, run_tokens: int = 0) -> "LoadedBuild":
        """Returns a copy that shares this build's sessions but has other limits on a run."""
        other = copy.copy(self)
        other.batcher = self._batcher(max_batch, run_tokens)
        return other

    def run(self, group: Sequence[Tensors], alone: bool = True) -> list[Tensors]:
        """The task's numbers for each of a group of feeds that `batcher.groups` put together."""
        try:
            outputs = self.batcher.run(group, alone)
        except Unsuited:
            if self._spare is None:
                raise
            return (
                [self.run([each], alone)[0] for each in group] if group[1:] else self._spare.run(group, alone)
            )
        return [self.task.read(feeds, each) for feeds, each in zip(group, outputs, strict=True)]

    def run_all(self, instances: Sequence[Tensors], alone: bool = True) -> list[Tensors]:
        numbers: dict[int, Tensors] = {}
        for group in self.batcher.groups(instances):
            numbers.update(
                zip(group, self.run([instances[position] for position in group], alone), strict=True)
            )
        return [numbers[position] for position in range(len(instances))]


def with_its_spares(
    folder: Path,
    model: Model,
    build: Build,
    layout: Layout,
    cores: int,
    task: Task[Any],
    check: SessionCheck | None = None,
) -> LoadedBuild:
    """Loads a build with its chain of fallbacks.

    An input for which a variant is unsuited goes to the plain build, and from there to the reference.
    """
    if build == model.reference_build:
        return LoadedBuild(folder, build, layout, cores, task)
    if build.variant:
        spare = with_its_spares(folder, model, replace(build, variant=""), layout, cores, task, check)
    else:
        spare = LoadedBuild(folder, model.reference_build, Layout(), cores, task)
    return LoadedBuild(folder, build, layout, cores, task, spare, check)
