"""Text in, one vector out."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from haizen.core.errors import ModelError
from haizen.core.predictor import Signature
from haizen.core.tensors import Array, Tensors
from haizen.tasks.config import EmbedConfig, Pooling
from haizen.tasks.tensors import MIN_COSINE
from haizen.tasks.text import TextEncoder

_POOLINGS: dict[Pooling, Callable[[Array], Array]] = {
    "cls": lambda tokens: tokens[0],
    "max": lambda tokens: tokens.max(axis=0),
    "mean": lambda tokens: tokens.mean(axis=0),
    "mean_sqrt": lambda tokens: tokens.sum(axis=0) / len(tokens) ** 0.5,
    "last": lambda tokens: tokens[-1],
}


class Embed:
    signature = Signature("embed", "text", "vector")
    agreement = f"cosine similarity of {MIN_COSINE} or more"

    def __init__(self, config: EmbedConfig, graph: Signature, folder: Path) -> None:
        self._config = config
        self._encoder = TextEncoder(config.text, graph, folder)
        self._output = graph.outputs[0].name
        self.padding: Mapping[str, int] | None = self._encoder.padding

    def prepare(self, instance: str, notices: dict[str, str]) -> Tensors:
        return self._encoder.encode(instance, notices)

    def read(self, feeds: Tensors, outputs: Tensors) -> Tensors:
        states = outputs[self._output]
        if states.ndim != 3:
            raise ModelError(f"expected a vector for each token; {self._output!r} has shape {states.shape}")
        tokens = states[0, : feeds["input_ids"].shape[1]]
        vector = np.concatenate([_POOLINGS[pooling](tokens) for pooling in self._config.pooling])
        if self._config.normalize:
            vector /= max(np.linalg.norm(vector), 1e-12)
        return {"embedding": vector[: self._config.dimensions]}

    def present(self, numbers: Tensors, parameters: Mapping[str, Any]) -> Any:
        if not np.isfinite(numbers["embedding"]).all():
            raise ModelError("the model's vector for this input is not finite")
        return numbers["embedding"].tolist()

    def agrees(self, numbers: Tensors, reference: Tensors) -> bool:
        vector, expected = numbers["embedding"], reference["embedding"]
        return bool(vector @ expected >= MIN_COSINE * np.linalg.norm(vector) * np.linalg.norm(expected))
