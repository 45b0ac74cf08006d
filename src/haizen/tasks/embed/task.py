"""Text in, one vector out."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from haizen.core.errors import ModelError
from haizen.core.predictor import Signature
from haizen.core.settings import Pooling
from haizen.core.task_schema import VECTOR, ModelFacts, TaskSchema
from haizen.core.tensors import Array, Tensors, TensorSpec
from haizen.tasks.base import Prepared, Task
from haizen.tasks.common.features import Features, of_tokens
from haizen.tasks.common.text.encoder import TextEncoder
from haizen.tasks.compiling import TaskCompiler
from haizen.tasks.embed.config import EmbedConfig
from haizen.tasks.tensors.task import MIN_COSINE

_POOLINGS: dict[Pooling, Callable[[Array], Array]] = {
    "cls": lambda tokens: tokens[0],
    "max": lambda tokens: tokens.max(axis=0),
    "mean": lambda tokens: tokens.mean(axis=0),
    "mean_sqrt": lambda tokens: tokens.sum(axis=0) / len(tokens) ** 0.5,
    "last": lambda tokens: tokens[-1],
    "weighted_mean": lambda tokens: np.average(tokens, 0, np.arange(1, len(tokens) + 1, dtype=np.float32)),
}


EMBEDDING = TaskSchema(VECTOR, (TensorSpec("embedding", "float32", (None, None)),))


class Embed(Task[EmbedConfig]):
    config_type = EmbedConfig
    signature = Signature("embed", "text", "vector", schema=EMBEDDING)
    agreement = f"cosine similarity of {MIN_COSINE} or more"

    def __init__(self, config: EmbedConfig, graph: Signature, folder: Path) -> None:
        super().__init__(config, graph, folder)
        self._encoder = TextEncoder(config.text, graph, folder)
        self._output = graph.outputs[0].name
        self.padding = self._encoder.padding
        self.facts = ModelFacts(config.text.max_tokens, pooling=config.pooling)

    @staticmethod
    def compiler() -> TaskCompiler[Any]:
        from haizen.tasks.embed.compiling import EmbedCompiler

        return EmbedCompiler()

    def prepare(self, instance: str, parameters: Mapping[str, Any], notices: dict[str, str]) -> Prepared:
        feeds = self._encoder.encode(instance, parameters, notices)
        return Prepared(feeds, tokens=feeds["input_ids"].size)

    def input_features(self, feeds: Tensors) -> Features:
        return of_tokens(feeds["input_ids"][0])

    def read(self, feeds: Tensors, outputs: Tensors) -> Tensors:
        states = outputs[self._output]
        if states.ndim != 3:
            raise ModelError(f"expected a vector for each token; {self._output!r} has shape {states.shape}")
        tokens = states[0, : feeds["input_ids"].shape[1]]
        vector = np.concatenate([_POOLINGS[pooling](tokens) for pooling in self.config.pooling])
        if self.config.normalize:
            vector /= max(np.linalg.norm(vector), 1e-12)
        return {"embedding": vector[: self.config.dimensions]}

    def present(self, numbers: Tensors, parameters: Mapping[str, Any], context: Any) -> Any:
        if not np.isfinite(numbers["embedding"]).all():
            raise ModelError("the model's vector for this input is not finite")
        return numbers["embedding"].tolist()

    def agrees(self, numbers: Tensors, reference: Tensors) -> bool:
        vector, expected = numbers["embedding"], reference["embedding"]
        return bool(vector @ expected >= MIN_COSINE * np.linalg.norm(vector) * np.linalg.norm(expected))
