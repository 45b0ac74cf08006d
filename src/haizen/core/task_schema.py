"""What a task tells clients. It is part of the model's description, so the front imports no task."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from haizen.core.tensors import TensorSpec

Schema = dict[str, Any]  # A JSON Schema.

STRING: Schema = {"type": "string"}
NUMBER: Schema = {"type": "number"}
INTEGER: Schema = {"type": "integer"}
COUNT: Schema = INTEGER | {"minimum": 1}
BOOLEAN: Schema = {"type": "boolean"}
BINARY: Schema = {"type": "string", "format": "binary"}


def object_of(**properties: Schema) -> Schema:
    return {"type": "object", "properties": properties, "required": list(properties)}


def array_of(items: Schema) -> Schema:
    return {"type": "array", "items": items}


ENCODED_FILE = object_of(b64={"type": "string", "contentEncoding": "base64"})
VECTOR = array_of(NUMBER)
EVERY_LABEL = 999_999_999  # As `top_k`, this is more labels than any model has.
COUNT_OUTPUT = TensorSpec("count", "int64", (None,))


@dataclass(frozen=True)
class RequestParameter:
    name: str
    meaning: str
    schema: Schema


@dataclass(frozen=True)
class TaskSchema:
    answer: Schema = field(default_factory=dict)  # The schema of one instance's answer.
    # The answers as tensors, whose first axis counts instances. Where an answer is an object or a list of
    # objects, each tensor holds the field of its name. If such lists differ in length, add `COUNT_OUTPUT`,
    # and they are filled up to the longest. With no outputs, each answer goes out as a string of JSON.
    outputs: tuple[TensorSpec, ...] = ()
    parameters: tuple[RequestParameter, ...] = ()  # The task's `prepare` or `present` reads these.
    # This says when the answer is a `Picture`. A client requests a picture with the parameter `draw`.
    picture: Literal["never", "always", "on request"] = "never"
    picture_holds_indices: bool = False  # If so, a lossy format such as a video's would change the answer.
    # The schema of one instance, for a task that takes an "object". A task that takes "text" has one if an
    # instance may also be an object of `text` and more fields.
    instance: Schema = field(default_factory=dict)

    @property
    def fields(self) -> dict[str, Schema]:
        """The schema of each field that an instance may have."""
        fields: dict[str, Schema] = self.instance.get("properties", {})
        return fields

    @property
    def required_fields(self) -> Sequence[str]:
        names: Sequence[str] = self.instance.get("required", ())
        return names


@dataclass(frozen=True)
class ModelFacts:
    """What some APIs report of a model, or need in order to translate a request."""

    max_tokens: int | None = None  # How many tokens of a text the model reads at once.
    labels: tuple[str, ...] = ()
    pooling: tuple[str, ...] = ()  # An embedding joins the results of these.
    prompts: tuple[str, ...] = ()  # The values that `prompt_name` may have.
    dimensions: int | None = None  # The length of an embedding, unless a request shortens it.


def strings(name: str, rank: int = 1) -> TensorSpec:
    return TensorSpec(name, "object", (None,) * rank, holds_bytes=True)


PICTURE_FORMAT = RequestParameter(
    "format", "The format of a picture in the answer: jpeg, png or webp", STRING
)
