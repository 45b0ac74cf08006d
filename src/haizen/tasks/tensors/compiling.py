"""Compile a bare graph. `compiler.checking.probes` makes up its inputs, by trying which shapes it runs."""

from haizen.core.model_spec import ModelSpec
from haizen.tasks.compiling import SavedGraph, TaskCompiler
from haizen.tasks.tensors.config import TensorsConfig


class TensorsCompiler(TaskCompiler[TensorsConfig]):
    exported_outputs = None

    def fitted(
        self, known: TensorsConfig | None, graph: SavedGraph, spec: ModelSpec
    ) -> tuple[TensorsConfig, list[str]]:
        return known or TensorsConfig(), []
