"""An embedding's settings."""

from typing import Literal

from msgspec import Struct, field

from haizen.core.settings import Pooling
from haizen.tasks.common.text.config import TextSettings
from haizen.tasks.config import TaskConfig

# This file of a bundle holds the tensors of its Dense modules, each under its module's position.
DENSE_FILE = "dense.safetensors"
Activation = Literal["Identity", "Tanh", "ReLU", "LeakyReLU", "GELU", "Sigmoid", "SiLU"]  # As in torch.nn.


class Dense(Struct, frozen=True):
    """A linear layer that the pooled vector goes through."""

    path: str  # The module's folder among the model's files.
    inputs: int
    outputs: int
    has_a_bias: bool
    activation: Activation
    has_a_residual: bool = False
    normalizes_first: bool = False  # Whether a Normalize module comes before it.

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each of its tensors, under the name that sentence-transformers gives it."""
        shapes: dict[str, tuple[int, ...]] = {"linear.weight": (self.outputs, self.inputs)}
        if self.has_a_bias:
            shapes["linear.bias"] = (self.outputs,)
        if self.has_a_residual and self.inputs != self.outputs:
            shapes["residual.weight"] = (self.outputs, self.inputs)
        return shapes


class Prompt(Struct, frozen=True):
    text: str
    max_tokens: int | None = None  # A model may have one limit for queries and another for documents.


class EmbedConfig(TaskConfig, frozen=True, tag="embed"):
    text: TextSettings  # Its prefix is the default prompt.
    pooling: tuple[Pooling, ...]
    normalize: bool
    dimensions: int | None = None  # The vector is truncated to this length after it is normalised.
    dense: tuple[Dense, ...] = ()
    prompts: dict[str, Prompt] = field(default_factory=dict)
    pools_the_prompt: bool = True
    token_width: int | None = None  # The length of a token's vector, if the files give it.
    normalizes_again: bool = False  # With --normalize, the vector is normalised after it is truncated too.

    @property
    def own_files(self) -> tuple[str, ...]:
        return (DENSE_FILE,) if self.dense else ()
