"""The modalities of users' code. They list no bodies, since its routes build those from its description."""

import json
from collections.abc import Mapping
from typing import Any

from haizen.core.messages import JSON_TYPE, Request
from haizen.core.modality import Conversion, Form, Modality
from haizen.core.predictor import Signature
from haizen.core.task_schema import strings
from haizen.core.tensors import TensorSpec
from haizen.modalities.image.modality import IMAGE_KEYS
from haizen.modalities.text.modality import TEXT_KEYS, text_from_value
from haizen.modalities.wrappers import unwrap
from haizen.serialization.text import decode_base64


class Arguments(Modality):
    """An instance is a function's arguments by name, each bytes, an array or a JSON value."""

    noun = "arguments"
    is_one_value = is_a_file = False

    def conversions(self) -> Mapping[Form, Conversion]:
        return {
            "blob": _arguments_from_blob,
            "value": _arguments_from_value,
            "arrays": lambda named, signature: named,
        }

    def tensor_inputs(self, signature: Signature) -> tuple[TensorSpec, ...]:
        """Returns a tensor for each parameter: an array is taken whole, and anything else as strings."""
        return tuple(
            TensorSpec(each.name, "float32", None) if each.takes == "array" else strings(each.name)
            for each in signature.parameters
        )


class Requests(Modality):
    """An instance is a whole Request, for a handler that reads bodies itself."""

    noun = ""
    fields = ("body",)
    is_one_value = is_a_file = False

    def conversions(self) -> Mapping[Form, Conversion]:
        return {"blob": _request_from_blob, "value": _request_from_value}


def _arguments_from_blob(blob: Any, signature: Signature) -> dict[str, Any]:
    return {signature.parameters[0].name: blob}


def _arguments_from_value(value: Any, signature: Signature) -> dict[str, Any]:
    """Reads a JSON value as arguments. An object holds them by name, unless it is itself the first one."""
    first, names = signature.parameters[0], {parameter.name for parameter in signature.parameters}
    if not isinstance(value, dict) or (
        first.takes == "object" and (len(names) == 1 or names.isdisjoint(value))
    ):
        return {first.name: value}
    is_wrapper = len(value) == 1 and next(iter(value)) in {*IMAGE_KEYS, *TEXT_KEYS} - names
    return {first.name: value} if is_wrapper and first.takes in ("image", "text", "bytes") else value


def _request_from_blob(blob: bytes, signature: Signature) -> Request:
    return Request(blob, [])


def _request_from_value(value: Any, signature: Signature) -> Request:
    if isinstance(value, dict) and isinstance(encoded := unwrap(value, ("b64",)), str):
        return Request(decode_base64(encoded), [(b"content-type", b"application/octet-stream")])
    if isinstance(value, str):
        return Request(text_from_value(value, signature).encode(), [(b"content-type", b"text/plain")])
    return Request(json.dumps(value).encode(), [JSON_TYPE])
