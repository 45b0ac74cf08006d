"""The seam between protocols and models."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from haizen.core.tensors import TensorSpec

# What one instance is: an image file's bytes, a string, or named arrays.
Takes = Literal["image", "text", "tensors"]


@dataclass(frozen=True)
class Signature:
    """One way to call a predictor."""

    name: str
    takes: Takes
    gives: Literal["classes", "vector", "tensors"]
    inputs: tuple[TensorSpec, ...] = ()
    outputs: tuple[TensorSpec, ...] = ()


@dataclass(frozen=True)
class Description:
    """What the front knows of a predictor. The first signature is the default."""

    signatures: tuple[Signature, ...]
    max_batch: int = 1
    build: str = ""


@dataclass(slots=True)
class Call:
    """One request, decoded."""

    signature: Signature
    instances: list[Any]
    parameters: Mapping[str, Any]
    # Ask between instances. Asking also tells the worker that the call is not hung.
    is_wanted: Callable[[], bool] = lambda: True
    # Set by the predictor for the client, such as {"truncated": "true"}.
    notices: dict[str, str] = field(default_factory=dict)


class Predictor(Protocol):
    """A loaded model."""

    description: Description

    def predict(self, calls: Sequence[Call], alone: bool) -> list[list[Any] | Exception]:
        """For each call, in order, one answer per instance or the error that this call caused.

        At most `description.max_batch` calls arrive at once. If this raises, the worker retries each
        half of the calls. `alone` says that nothing else is running, so all cores may be used.
        Each lane of the worker calls this from its own thread.
        """
        ...


@dataclass(frozen=True)
class Launch:
    """How to start a deployment's workers."""

    loader: str  # "module:function". It takes `arguments` and returns a Predictor.
    arguments: dict[str, Any]
    lanes: int = 1  # Batches that one worker runs at once: above 1 only for a thread-safe predictor.
    workers: int = 1
