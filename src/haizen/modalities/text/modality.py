"""An instance is a string."""

from collections.abc import Mapping
from typing import Any

from haizen.core.errors import BadInput, TooLarge
from haizen.core.modality import Conversion, Form, Modality
from haizen.core.predictor import Signature
from haizen.core.settings import MAX_TEXT_CHARACTERS
from haizen.core.task_schema import STRING, Schema, array_of, object_of
from haizen.modalities.wrappers import unwrap
from haizen.serialization.text import decode_base64, decode_text, preview

TEXT_KEYS = ("text", "data")


class Texts(Modality):
    noun = "text"
    fields = (*TEXT_KEYS, "inputs")
    is_a_file = False
    is_text = True

    def conversions(self) -> Mapping[Form, Conversion]:
        return {"blob": _text_from_blob, "value": text_from_value, "python": _text_from_python}

    def bodies(self, signature: Signature) -> dict[str, Schema]:
        either = {"anyOf": [object_of(text=STRING), object_of(instances=array_of(STRING))]}
        return {"text/plain": STRING, "application/json": either}


def _text_from_blob(blob: bytes, signature: Signature) -> str:
    return text_from_value(decode_text(blob), signature)


def text_from_value(value: Any, signature: Signature) -> str:
    found = unwrap(value, TEXT_KEYS)
    if isinstance(found, dict) and isinstance(encoded := unwrap(found, ("b64",)), str):
        found = decode_text(decode_base64(encoded))
    if not isinstance(found, str):
        raise BadInput(f'expected a string or {{"text": "..."}}; got {preview(value)}')
    if len(found) > MAX_TEXT_CHARACTERS:
        raise TooLarge(f"the text has {len(found):,} characters; the limit is {MAX_TEXT_CHARACTERS:,}")
    if not found.strip():
        raise BadInput("the text is empty")
    try:
        found.encode()
    except UnicodeEncodeError:
        raise BadInput("the text holds half of a surrogate pair") from None
    return found


def _text_from_python(given: Any, signature: Signature) -> str:
    if not isinstance(given, str):
        raise BadInput(f"this model takes a string; got a {type(given).__name__}")
    return text_from_value(given, signature)
