"""Make ONNX Runtime's int8 build of a graph of dense layers."""

import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import onnx
from msgspec.structs import replace

from haizen.compiler.int8.graph import Int8Graph
from haizen.compiler.int8.sparing import layers_to_spare
from haizen.core.tensors import Tensors
from haizen.host import cpu
from haizen.runtime.bundles.loading import LoadedBuild
from haizen.runtime.bundles.manifest import Build, Layout, Model
from haizen.tasks.base import create_task


class Spared(NamedTuple):
    graph: Path
    layers: int
    share_of_the_work: float


def suits(build: Build, graph: onnx.GraphProto) -> bool:
    """Whether the build's int8 is made here. A convolutional network is left to its engine."""
    operators = [node.op_type for node in graph.node]
    is_convolutional = operators.count("Conv") >= max(operators.count("MatMul"), 1)
    return build.engine == "onnxruntime" and not is_convolutional


class DenseBuilder:
    """`build` names the float32 graph, and `bundle` is the folder that holds it."""

    def __init__(self, bundle: Path, model: Model, build: Build, calibration: Sequence[Tensors]) -> None:
        self._bundle, self._build, self._calibration = bundle, build, calibration
        self._task = create_task(model.task, model.graph, bundle)

    def quantize(self, folder: Path) -> Path:
        """Writes the int8 graph into `folder`."""
        with tempfile.TemporaryDirectory(dir=self._bundle) as scratch:
            return self._graph(scratch).save(folder)

    def spare_the_worst(self, folder: Path, min_agreement: float) -> Spared | None:
        """Writes the graph with its worst layers in float32, unless no choice of them would agree enough."""
        with tempfile.TemporaryDirectory(dir=self._bundle) as scratch:
            graph = self._graph(scratch)

            def trial(spared: Collection[str], samples: Sequence[Tensors]) -> list[Tensors]:
                draft = replace(self._build, graph=str(graph.draft(spared)))
                loaded = LoadedBuild(self._bundle, draft, Layout(), cpu.cores(), self._task)
                return [self._task.comparator.kept(loaded.run([feeds])[0]) for feeds in samples]

            if not (
                names := layers_to_spare(graph.work, trial, self._task, self._calibration, min_agreement)
            ):
                return None
            share = sum(graph.work[name] for name in names) / sum(graph.work.values())
            return Spared(graph.save(folder, names), len(names), share)

    def _graph(self, scratch: str) -> Int8Graph:
        source = self._bundle / self._build.graph
        return Int8Graph(source, self._calibration, Path(scratch), self._task.has_several_rows)
