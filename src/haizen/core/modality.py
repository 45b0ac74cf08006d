"""What a modality is: one kind of input, such as pictures or text, on every protocol."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, Literal

from haizen.core.predictor import Signature
from haizen.core.registry import Registry
from haizen.core.settings import MAX_INSTANCES, MB
from haizen.core.task_schema import BINARY, ENCODED_FILE, Schema, array_of, object_of, strings
from haizen.core.tensors import TensorSpec

# What a codec read: bytes, a JSON-like value or named arrays. "python" is what `haizen.load` is given.
Form = Literal["blob", "value", "arrays", "python"]
Conversion = Callable[[Any, Signature], Any]


class Modality(ABC):
    """The front loads this too, so its module imports an array library only inside `conversions`.

    The defaults suit a kind of file, such as audio.
    """

    noun: str  # For messages, as in "it takes photos". Empty if it takes anything.
    # The fields of a form that hold an instance. The first also names the input where all is tensors.
    fields: tuple[str, ...]
    # Whether an instance is one value: bytes, a string or a JSON value, which the task then decodes. Every
    # protocol, batch job and capture handles those alike. The others have formats of their own in each codec.
    is_one_value = True
    is_a_file = True  # Then each file among --samples is one instance, whatever its name.
    is_text = False  # Then a body has a charset, and a file of --samples or CSV may hold one on each line.
    most_instances = MAX_INSTANCES  # In one request.
    long_bytes = 1 * MB  # A larger body is too long for the express lane, even before it is decoded.

    @abstractmethod
    def conversions(self) -> Mapping[Form, Conversion]:
        """Returns how each form becomes an instance. A worker asks once, and refuses the other forms.

        A conversion raises a HaizenError for bad input. "blob" and "value" are needed.
        """

    def checked_field(self, data: bytes) -> bytes:
        """Sees each of a URL-encoded form's `fields` before it is converted."""
        return data

    def tensor_inputs(self, signature: Signature) -> tuple[TensorSpec, ...]:
        """The first axis counts instances."""
        return (strings(self.fields[0]),)

    def bodies(self, signature: Signature) -> dict[str, Schema]:
        """Returns the schemas of a request's body for OpenAPI, by content type."""
        return {
            "application/octet-stream": BINARY,
            "multipart/form-data": object_of(file=BINARY),
            "application/json": {"anyOf": [ENCODED_FILE, object_of(instances=array_of(ENCODED_FILE))]},
        }


MODALITIES = Registry[Callable[[], Modality]]("modalities")


@functools.cache
def modality_named(name: str) -> Modality:
    return MODALITIES[name]()
