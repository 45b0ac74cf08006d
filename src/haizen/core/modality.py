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

# A form is what a codec read: bytes, a JSON-like value or named arrays. `haizen.load` passes the form
# "python".
Form = Literal["blob", "value", "arrays", "python"]
Conversion = Callable[[Any, Signature], Any]


class Modality(ABC):
    """One kind of input, and how each protocol's data becomes an instance of it.

    The front loads modalities too, so a subclass must import array libraries only inside `conversions`. The
    defaults suit a kind of file, such as audio.
    """

    noun: str  # The word in messages such as "it takes photos". It is empty if any input will do.
    # The form fields that hold an instance. The first also names the input in protocols that have only
    # tensors.
    fields: tuple[str, ...]
    # Whether an instance is one value: bytes, a string or a JSON value, which the task then decodes. Every
    # protocol, batch job and capture handles those alike. The others have formats of their own in each codec.
    is_one_value = True
    is_a_file = True  # If true, each file among --samples is one instance, whatever its name.
    # If true, a body has a charset, and a file of samples or CSV may hold one instance on each line.
    is_text = False
    most_instances = MAX_INSTANCES  # The most instances that one request may hold.
    long_bytes = 1 * MB  # A larger body is too long for the express lane, even before it is decoded.

    @abstractmethod
    def conversions(self) -> Mapping[Form, Conversion]:
        """Returns how each form becomes an instance. A worker asks once, and refuses the other forms.

        A conversion raises a HaizenError for bad input. "blob" and "value" are needed.
        """

    def checked_field(self, data: bytes) -> bytes:
        """Receives each of the `fields` of a URL-encoded form before conversion, and may refuse it."""
        return data

    def tensor_inputs(self, signature: Signature) -> tuple[TensorSpec, ...]:
        """Returns the inputs as tensors, whose first axis counts instances."""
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
