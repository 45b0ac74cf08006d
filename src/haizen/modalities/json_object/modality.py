"""An instance is a dict. The task checks its fields, and describes them in `TaskSchema.instance`."""

from collections.abc import Mapping
from typing import Any

from haizen.core.errors import BadInput
from haizen.core.modality import Conversion, Form, Modality
from haizen.core.predictor import Signature
from haizen.core.task_schema import Schema, array_of, object_of
from haizen.serialization.text import parse_json, preview


class JsonObjects(Modality):
    noun = "JSON objects"
    fields = ("input",)
    is_a_file = False

    def conversions(self) -> Mapping[Form, Conversion]:
        return {"blob": _from_blob, "value": _from_value}

    def bodies(self, signature: Signature) -> dict[str, Schema]:
        one = signature.schema.instance
        return {"application/json": {"anyOf": [one, object_of(instances=array_of(one))]}}


def _from_blob(blob: bytes, signature: Signature) -> dict[str, Any]:
    try:
        value = parse_json(blob)
    except BadInput as error:
        raise BadInput(f"{_expected(signature)}; the input is {error}") from None
    return _checked(value, signature)


def _from_value(value: Any, signature: Signature) -> dict[str, Any]:
    """Reads an object. A string is parsed as JSON, since that is how a tensor or a cell carries an object."""
    if isinstance(value, str):
        return _from_blob(value.encode(errors="surrogatepass"), signature)
    return _checked(value, signature)


def _checked(value: Any, signature: Signature) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise BadInput(f"{_expected(signature)}; got {preview(value)}")
    return value


def _expected(signature: Signature) -> str:
    names = ", ".join(signature.schema.fields)
    return f"expected a JSON object{names and ' with '}{names}"
