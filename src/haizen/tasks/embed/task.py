"""Text in, one vector out."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from haizen.core.errors import BadInput, ModelError
from haizen.core.predictor import Signature
from haizen.core.task_schema import (
    BOOLEAN,
    COUNT,
    STRING,
    VECTOR,
    ModelFacts,
    RequestParameter,
    Schema,
    TaskSchema,
)
from haizen.core.tensors import Array, Tensors
from haizen.modalities.vectors import checked_vector
from haizen.serialization.text import preview
from haizen.tasks.base import Prepared, Task
from haizen.tasks.common.features import Features, of_tokens
from haizen.tasks.common.parameters import is_on, whole_number
from haizen.tasks.common.text.encoder import TextEncoder
from haizen.tasks.common.text.truncation import TRUNCATION_PARAMETERS
from haizen.tasks.common.vectors import COSINE_AGREEMENT, EMBEDDING_OUTPUT, length_of, vectors_agree
from haizen.tasks.comparator import Comparator
from haizen.tasks.compiling import TaskCompiler
from haizen.tasks.embed.config import EmbedConfig, Prompt
from haizen.tasks.embed.modules import DenseLayers, pooled


def _schema(prompts: Schema) -> TaskSchema:
    parameters = (
        RequestParameter(
            "prompt_name", "Which of the model's prompts goes before the text", STRING | prompts
        ),
        RequestParameter(
            "dimensions",
            "Shortens the vector to this length, before it is normalised",
            COUNT,
        ),
        RequestParameter(
            "normalize",
            "Whether the vector is scaled to a length of 1. By default it is if the model does that",
            BOOLEAN,
        ),
        *TRUNCATION_PARAMETERS,
    )
    return TaskSchema(VECTOR, (EMBEDDING_OUTPUT,), parameters)


EMBEDDING = _schema({})


class _Prompted(NamedTuple):
    """How a text is read under one prompt."""

    prefix: str
    encoder: TextEncoder
    skipped: int  # How many tokens at the start are left out of the pooling.


class _VectorComparator(Comparator):
    def error(self, actual: Sequence[Tensors], expected: Sequence[Tensors]) -> float:
        """Measures only the vector, since its length before normalising would outweigh all its numbers."""
        return super().error(actual, [{"embedding": each["embedding"]} for each in expected])


class Embed(Task[EmbedConfig]):
    """Its numbers are the model's usual `embedding`, and if that is normalised, its `length` before.

    `read` does not see the request. So a model that leaves its prompt out of the pooling has such numbers for
    each length that its prompts have, and `present` chooses among them.
    """

    config_type = EmbedConfig
    signature = Signature("embed", "text", "vector", schema=EMBEDDING)
    agreement = COSINE_AGREEMENT
    comparator = _VectorComparator()

    def __init__(self, config: EmbedConfig, graph: Signature, folder: Path) -> None:
        super().__init__(config, graph, folder)
        self._encoder = TextEncoder(config.text, graph, folder)
        self._dense = DenseLayers(config.dense, folder)
        self._output = graph.outputs[0].name
        self._usual = self._prompted(Prompt(config.text.prefix), folder)
        self._named = {name: self._prompted(prompt, folder) for name, prompt in config.prompts.items()}
        self._suffixes = {each.skipped: f" after {each.skipped}" for each in self._named.values()}
        self._suffixes[self._usual.skipped] = ""
        self.padding = self._encoder.padding
        if self._named:
            self.signature = dataclasses.replace(self.signature, schema=_schema({"enum": list(self._named)}))
        self.facts = ModelFacts(
            config.text.max_tokens,
            pooling=config.pooling,
            prompts=tuple(self._named),
            dimensions=self._size(),
        )

    def _prompted(self, prompt: Prompt, folder: Path) -> _Prompted:
        encoder, settings = self._encoder, self.config.text
        if prompt.max_tokens not in (None, settings.max_tokens):
            encoder = TextEncoder(replace(settings, max_tokens=prompt.max_tokens), self.graph, folder)
        if self.config.pools_the_prompt or not prompt.text:
            return _Prompted(prompt.text, encoder, 0)
        # sentence-transformers counts the tokens of the prompt alone, but for a special one at its end.
        ids = self._encoder.encode("", {}, {}, prompt.text)["input_ids"][0]
        last = encoder.tokenizer.get_added_tokens_decoder().get(int(ids[-1]))
        return _Prompted(prompt.text, encoder, len(ids) - bool(last and last.special))

    def _size(self) -> int | None:
        config = self.config
        width = (self.graph.outputs[0].shape or (None,))[-1] or config.token_width
        size = config.dense[-1].outputs if config.dense else width and width * len(config.pooling)
        return size and min(size, config.dimensions or size)

    @staticmethod
    def compiler() -> TaskCompiler[Any]:
        from haizen.tasks.embed.compiling import EmbedCompiler

        return EmbedCompiler()

    def prepare(self, instance: str, parameters: Mapping[str, Any], notices: dict[str, str]) -> Prepared:
        prefix, encoder, skipped = self._prompt_named(parameters.get("prompt_name"))
        _dimensions(parameters, self.facts.dimensions)  # A bad value is refused before the model runs.
        feeds = encoder.encode(instance, parameters, notices, prefix)
        if (tokens := feeds["input_ids"].size) <= skipped:
            raise BadInput("the model reads no token of the text but those of its prompt")
        return Prepared(feeds, self._suffixes[skipped], tokens)

    def _prompt_named(self, name: Any) -> _Prompted:
        if name is None:
            return self._usual
        if not isinstance(name, str) or name not in self._named:
            names = f"its prompts are: {', '.join(self._named)}" if self._named else "its files name none"
            raise BadInput(f"the model has no prompt named {preview(name)}; {names}")
        return self._named[name]

    def input_features(self, feeds: Tensors) -> Features:
        return of_tokens(feeds["input_ids"][0])

    def prediction_features(self, numbers: Tensors) -> Features:
        return super().prediction_features({"embedding": numbers["embedding"]})

    def read(self, feeds: Tensors, outputs: Tensors) -> Tensors:
        config, states = self.config, outputs[self._output]
        if states.ndim != 3:
            raise ModelError(f"expected a vector for each token; {self._output!r} has shape {states.shape}")
        tokens, numbers = states[0, : feeds["input_ids"].shape[1]], {}
        for skipped, suffix in self._suffixes.items():
            # A text may be shorter than a prompt that it was not given, whose numbers are then never used.
            vector = self._dense(pooled(tokens, config.pooling, min(skipped, len(tokens) - 1)))
            if config.normalize:
                numbers[f"length{suffix}"] = np.array([length := length_of(vector)], np.float32)
                vector = vector / length
            numbers[f"embedding{suffix}"] = vector[: config.dimensions]
        return numbers

    def present(self, numbers: Tensors, parameters: Mapping[str, Any], context: Any) -> Any:
        config, suffix = self.config, context or ""
        vector: Array = checked_vector(numbers[f"embedding{suffix}"])
        size = _dimensions(parameters, len(vector))
        vector = vector[:size]
        if not is_on(parameters, "normalize", default=config.normalize):
            return checked_vector(vector * numbers[f"length{suffix}"]) if config.normalize else vector
        if size or config.normalizes_again or parameters.get("normalize") is not None:
            return checked_vector(vector / length_of(vector))
        return vector

    def agrees(self, numbers: Tensors, reference: Tensors) -> bool:
        return vectors_agree(numbers["embedding"], reference["embedding"])


def _dimensions(parameters: Mapping[str, Any], most: int | None) -> int | None:
    size = whole_number(parameters, "dimensions")
    if size and most and size > most:
        raise BadInput(f"dimensions is {size}, but the model's vectors have only {most}")
    return size
