"""An ONNX graph whose dense layers can each be in int8 or in float32."""

from collections.abc import Collection, Sequence
from pathlib import Path

import onnx

from haizen.compiler.int8 import weights
from haizen.compiler.int8.calibration import observe
from haizen.compiler.int8.layers import dense_layers
from haizen.compiler.int8.rewrite import LayerWriter, Patch, patched
from haizen.core.tensors import Tensors
from haizen.runtime.engines.onnxruntime import fold_constants

# The cheapest layers, up to this share of the work, stay in float32. A classifier's head is among them.
_NOT_WORTH_ITS_ERROR = 0.01


class Int8Graph:
    """`work` has the cost of each layer that can be in int8, by the name of its input.

    `scratch` is an empty folder, which must last as long as this does. `splits` says that each row of a
    sample is a whole input. Raises ValueError if the graph has no such layer.
    """

    def __init__(
        self, graph: Path, calibration: Sequence[Tensors], scratch: Path, splits: bool = False
    ) -> None:
        self._scratch = scratch
        self._model = model = onnx.load(fold_constants(graph, scratch), load_external_data=False)
        layers = dense_layers(model.graph)
        seen = observe(model, scratch, layers, calibration, splits) if layers else []
        negligible = _NOT_WORTH_ITS_ERROR * sum(each.work for each in seen)
        self._patches: dict[str, Patch] = {}
        self.work: dict[str, float] = {}
        for layer, (tokens, work) in sorted(zip(layers, seen, strict=True), key=lambda pair: pair[1].work):
            negligible -= work
            if negligible >= 0 or not len(tokens):
                continue
            if patch := LayerWriter(model, layer, scratch / "int8.bin").patch(tokens):
                self._patches[layer.input], self.work[layer.input] = patch, work
        if not self.work:
            raise ValueError("the graph has no product with a constant float32 matrix")

    def draft(self, spared: Collection[str]) -> Path:
        """Writes the graph with the `spared` layers in float32, for a trial. The next draft replaces it."""
        (path := self._scratch / "draft.onnx").write_bytes(self._without(spared).SerializeToString())
        return path

    def save(self, folder: Path, spared: Collection[str] = ()) -> Path:
        return weights.save(self._without(spared), self._scratch, folder)

    def _without(self, spared: Collection[str]) -> onnx.ModelProto:
        return patched(self._model, (patch for name, patch in self._patches.items() if name not in spared))
