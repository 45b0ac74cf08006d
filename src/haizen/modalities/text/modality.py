"""An instance is a string.

If the task has a `TaskSchema.instance`, it may also be a dict of `text` and more, which the task checks.
"""

import contextlib
from collections.abc import Mapping
from typing import Any

from haizen.core.errors import BadInput, TooLarge
from haizen.core.modality import Conversion, Form, Modality
from haizen.core.predictor import Signature
from haizen.core.settings import MAX_TEXT_CHARACTERS
from haizen.core.task_schema import STRING, Schema, array_of, object_of
from haizen.modalities.wrappers import unwrap
from haizen.serialization.text import decode_base64, decode_text, parse_json, preview

TEXT_KEYS = ("text", "data")
Instance = str | dict[str, Any]


class Texts(Modality):
    noun = "text"
    fields = (*TEXT_KEYS, "inputs")
    is_a_file = False
    is_text = True

    def conversions(self) -> Mapping[Form, Conversion]:
        return {"blob": _from_blob, "value": _from_value, "python": _from_python}

    def bodies(self, signature: Signature) -> dict[str, Schema]:
        objects = [signature.schema.instance] if signature.schema.instance else []
        instance = {"anyOf": [STRING, *objects, object_of(text=STRING)]} if objects else STRING
        either = {"anyOf": [*objects, object_of(text=STRING), object_of(instances=array_of(instance))]}
        return {"text/plain": STRING, "application/json": either}


def _from_blob(blob: bytes, signature: Signature) -> Instance:
    return _from_value(decode_text(blob), signature)


def _from_value(value: Any, signature: Signature) -> Instance:
    if not signature.schema.instance:
        return text_from_value(value, signature)
    if _is_an_object(found := unwrap(value, TEXT_KEYS), signature):
        return dict(found)
    text = text_from_value(value, signature)
    # A string under the key `text` is never parsed, so any string can be sent as a text.
    return (found is value and _object_in(text, signature)) or text


def text_from_value(value: Any, signature: Signature) -> str:
    found = unwrap(value, TEXT_KEYS)
    if isinstance(found, dict) and isinstance(encoded := unwrap(found, ("b64",)), str):
        found = decode_text(decode_base64(encoded))
    if not isinstance(found, str):
        fields = ", ".join(map('"{}"'.format, signature.schema.required_fields))
        forms = f'a string, {{"text": "..."}} or {{{fields}}}' if fields else 'a string or {"text": "..."}'
        raise BadInput(f"expected {forms}; got {preview(value)}")
    return checked_text(found)


def checked_text(text: str, name: str = "the text", may_be_empty: bool = False) -> str:
    if len(text) > MAX_TEXT_CHARACTERS:
        raise TooLarge(f"{name} has {len(text):,} characters; the limit is {MAX_TEXT_CHARACTERS:,}")
    if not may_be_empty and not text.strip():
        raise BadInput(f"{name} is empty")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise BadInput(f"{name} holds half of a surrogate pair") from None
    return text


def _is_an_object(value: Any, signature: Signature) -> bool:
    fields = signature.schema.fields
    return isinstance(value, dict) and any(name in value for name in fields if name != "text")


def _object_in(text: str, signature: Signature) -> dict[str, Any] | None:
    """Reads a string that is the task's own object in JSON, which is how a tensor or a file carries one."""
    if text.lstrip()[:1] == "{":
        with contextlib.suppress(BadInput):
            value = parse_json(text.encode())
            if _is_an_object(value, signature) and "text" in value:
                return dict(value)
    return None


def _from_python(given: Any, signature: Signature) -> Instance:
    if not isinstance(given, str) and not (isinstance(given, dict) and signature.schema.instance):
        raise BadInput(f"this model takes a string; got a {type(given).__name__}")
    return _from_value(given, signature)
