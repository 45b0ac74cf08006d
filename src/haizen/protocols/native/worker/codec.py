"""The bodies of POST /predict. docs/reference/http-api.md describes each form."""

import functools
import re
from typing import Any, cast
from urllib.parse import parse_qsl

import msgspec

from haizen.core.columns import Column
from haizen.core.errors import BadInput, HaizenError
from haizen.core.messages import JSON_TYPE, Request, Result, error_result, header
from haizen.core.modality import Form, modality_named
from haizen.core.predictor import Call, Description, Signature
from haizen.core.tensors import Tensors
from haizen.modalities.conversions import convert, convert_each
from haizen.modalities.table.bodies import read_body
from haizen.modalities.tensor.arrays import to_tensors, to_value
from haizen.modalities.tensor.instances import as_rows, stacked
from haizen.modalities.tensor.numpy_files import NPY_MAGIC, ZIP_MAGIC, read_numpy, write_npz
from haizen.modalities.tensor.signatures import default_signature
from haizen.modalities.values import Picture, to_json
from haizen.modalities.vectors import Vector
from haizen.protocols.native.worker.functions import decode_for_function
from haizen.protocols.native.worker.handlers import decode_for_handler
from haizen.protocols.native.worker.objects import (
    objects_in_csv,
    other_fields,
    refuse_parameters,
    signature_for,
    without_parameters,
)
from haizen.runtime.codec import Encode
from haizen.serialization.bodies import (
    charset_of,
    check_instances,
    is_json,
    is_multipart,
    set_parameter,
    take_parameters,
)
from haizen.serialization.forms import Fields, check_it_is_no_form, read_form
from haizen.serialization.json_arrays import JsonArray
from haizen.serialization.json_bodies import parse_body
from haizen.serialization.json_writing import write_json
from haizen.serialization.multipart import Part, parse_multipart
from haizen.serialization.text import ascii_start, decode_text, preview

NPZ_TYPE = b"application/x-npz"
# These may not be given conflicting values. Other parameters are ignored, so they may be repeated.
_SETTINGS = ("top_k", "threshold", "draw", "format", "signature", "header")
_TEXT_COLUMN = (Column("text", "text"),)
_SEVERAL_LINES = re.compile(rb"\S[ \t]*+[\r\n]\s*+\S")
_to_json = msgspec.json.Encoder(
    enc_hook=lambda array: array.as_json() if type(array) is Vector else to_value(array)
).encode


class NativeCodec:
    def decode(self, request: Request, description: Description) -> tuple[Call, Encode]:
        default = description.signatures[0]
        if default.takes == "arguments":
            return decode_for_function(request, default)
        if default.takes == "request":
            return decode_for_handler(request, default)
        if not request.body:
            raise BadInput("the body is empty; send a file, multipart form data or JSON")
        parameters: dict[str, Any] = {}
        if request.query:
            for name, value in parse_qsl(request.query.decode(errors="replace"), keep_blank_values=True):
                _set(parameters, name, value, default)
        signature = _signature(description, parameters.get("signature"))
        if description.signatures[2:] and "signature" not in parameters:
            signature = signature_for(request.body, signature, description)
        instances, encode = _read(request, signature, parameters)
        if encode is _encode_outputs and NPZ_TYPE in header(request.headers, b"accept"):
            encode = _encode_npz
        elif signature.schema.picture == "always":
            encode = _picture_encoder(request, is_one=encode is _encode_one)
        elif signature.schema.picture == "on request":
            if encode is _encode_one:
                parameters = _drawing_asked_for(request) | parameters
            encode = functools.partial(_encode_unless_drawn, request, encode)
        return Call(signature, instances, parameters), encode

    def encode_error(self, error: HaizenError) -> Result:
        return error_result(error)


def _is_a_setting(name: str, signature: Signature) -> bool:
    return name in _SETTINGS or any(name == each.name for each in signature.schema.parameters)


def _set(parameters: dict[str, Any], name: str, value: str, signature: Signature) -> None:
    if _is_a_setting(name, signature):
        set_parameter(parameters, name, value)
    else:
        parameters[name] = value


def _signature(description: Description, name: str | None) -> Signature:
    if name is None:
        return default_signature(description)
    for signature in description.signatures:
        if name == signature.name:
            return signature
    names = ", ".join(signature.name for signature in description.signatures)
    raise BadInput(f"there is no signature {preview(name)}; this model has: {names}")


def _read(request: Request, signature: Signature, parameters: dict[str, Any]) -> tuple[list[Any], Encode]:
    """Decodes a body. Its first bytes outweigh its content type, which clients often get wrong."""
    body = request.body
    content_type = header(request.headers, b"content-type")
    if signature.takes == "rows":
        rows, is_one = read_body(body, content_type, signature.columns, parameters)
        # The rows may be `NumberRows`, which behave like a list.
        return cast(list[Any], rows), _encode_value if is_one else _encode_values
    declared, modality = content_type.lower(), modality_named(signature.takes)
    if is_multipart(body, declared):
        return _read_multipart(body, content_type, signature, parameters)
    if modality.is_text and declared.startswith(b"text/csv"):
        if objects := objects_in_csv(body, declared, signature, parameters):
            return convert_each(objects, "value", signature), _encode_predictions
        has_several = _SEVERAL_LINES.search(body)
        if has_several or ascii_start(body).startswith(b'"'):  # A cell's quotes are no part of its text.
            rows, _ = read_body(body, declared, _TEXT_COLUMN, parameters)
            texts = convert_each([text or "" for (text,) in rows], "value", signature)
            return texts, _encode_predictions if has_several else _encode_one
    if is_json(body, declared, may_be_any_text=modality.is_text):
        value = parse_body(body, _is_tensor if signature.takes == "tensors" else None)
        return _read_json(value, signature, parameters)
    if names := modality.fields:
        if fields := read_form(body, declared, names.__contains__):
            return _read_form(fields, charset_of(declared), signature, parameters)
        check_it_is_no_form(body, declared, names[0])
    if body.startswith(NPY_MAGIC) or (signature.takes == "tensors" and body.startswith(ZIP_MAGIC)):
        return _one(read_numpy(body), "arrays", signature)
    if modality.is_text and (charset := charset_of(declared)):
        return _one(decode_text(body, charset), "value", signature)
    return _one(body, "blob", signature)


def _is_tensor(keys: tuple[str, ...]) -> bool:
    return keys[:1] != ("parameters",)


def _read_form(
    fields: Fields, charset: str, signature: Signature, parameters: dict[str, Any]
) -> tuple[list[Any], Encode]:
    """As in a multipart form, an input that is given several times is several instances."""
    modality, inputs = modality_named(signature.takes), []
    names = modality.fields
    for name, data in fields:
        if name in names:
            inputs.append(data)
        elif _is_a_setting(name, signature) and name != "signature":
            set_parameter(parameters, name, data.decode(errors="replace"))
        else:
            raise BadInput(f"the form has the field {preview(name)}, and the model takes only {names[0]!r}")
    if modality.is_text:
        instances = convert_each([decode_text(each, charset) for each in inputs], "value", signature)
    else:
        instances = convert_each(list(map(modality.checked_field, inputs)), "blob", signature)
    return instances, _encode_one if len(instances) == 1 else _encode_predictions


def _read_json(value: Any, signature: Signature, parameters: dict[str, Any]) -> tuple[list[Any], Encode]:
    if isinstance(value, dict) and ("instances" in value or "inputs" in value):
        key = "instances" if "instances" in value else "inputs"
        if not any(spec.name == key for spec in signature.inputs) or len(value) == 1:
            take_parameters(value, key, parameters)
            value = value[key]
            if key == "instances":
                return _read_instances(value, signature)
    if isinstance(value, list) and signature.takes != "tensors":
        return _read_instances(value, signature)
    return _one(without_parameters(value, signature, parameters), "value", signature)


def _read_instances(values: Any, signature: Signature) -> tuple[list[Any], Encode]:
    if not isinstance(values, JsonArray):
        check_instances(values)
    if signature.takes != "tensors":
        refuse_parameters(values, signature)
        return convert_each(values, "value", signature), _encode_predictions
    batches = stacked(values, signature)
    rows_in_each = len(next(iter(batches[0].values()), values))
    return convert_each(batches, "value", signature), functools.partial(_encode_rows, rows_in_each)


def _read_multipart(
    body: bytes, content_type: bytes, signature: Signature, parameters: dict[str, Any]
) -> tuple[list[Any], Encode]:
    parts = parse_multipart(body, content_type)
    file_fields = {part.name for part in parts if part.is_file}
    declared = {each.name for each in signature.schema.parameters} - file_fields
    inputs = []
    for part in parts:
        if part.name in other_fields(signature):
            raise BadInput(f"a form cannot hold the field {part.name!r}; send the instance as JSON")
        is_a_parameter = part.name == "top_k" or part.name in declared
        if is_a_parameter or (signature.takes != "tensors" and _is_aside(part, file_fields)):
            _set(parameters, part.name, part.data.decode(errors="replace"), signature)
        else:
            inputs.append(part)
    if not inputs:
        raise BadInput("the multipart body has no file or field to predict on")
    if len(inputs) == 1:
        return _one(inputs[0].data, "blob", signature)
    if signature.takes != "tensors":
        return convert_each([part.data for part in inputs], "blob", signature), _encode_predictions
    if len({part.name for part in inputs}) != len(inputs):
        raise BadInput("the multipart body gives an input twice")
    named = {
        part.name: read_numpy(data)
        if (data := part.data).startswith(NPY_MAGIC)
        else parse_body(data, _is_tensor)
        for part in inputs
    }
    return [to_tensors(named, signature)], _encode_outputs


def _is_aside(part: Part, file_fields: set[str]) -> bool:
    """Whether a part is a setting and not an input, as a short field beside files is, such as an id."""
    if not file_fields or part.name in {*file_fields, "text"}:
        return False
    return len(part.data) < 1024 and b"\0" not in part.data


def _one(item: Any, form: Form, signature: Signature) -> tuple[list[Any], Encode]:
    return [convert(item, form, signature)], _encode_outputs if signature.gives == "tensors" else _encode_one


def _reply(value: Any) -> Result:
    return Result(200, [JSON_TYPE], _to_json(value) + b"\n")


def _picture_encoder(request: Request, is_one: bool) -> Encode:
    """Returns an encoder that sends a single picture as the request came: raw, or in JSON."""
    accept = header(request.headers, b"accept")
    wants_json = b"json" in accept or (is_json(request.body, b"", False) and b"image/" not in accept)

    def encode(call: Call, answers: list[Picture]) -> Result:
        if is_one and not wants_json:
            kind = b"content-type", answers[0].media_type.encode()
            return Result(200, [kind], bytes(answers[0]))
        values = [{"b64": bytes(each)} for each in answers]
        return _reply(values[0] if is_one else {"predictions": values})

    return encode


def _drawing_asked_for(request: Request) -> dict[str, Any]:
    """Reads Accept for a drawing. Only its first type counts, since browsers always accept images."""
    first = header(request.headers, b"accept").partition(b",")[0].partition(b";")[0].strip().lower()
    if not first.startswith(b"image/"):
        return {}
    form = first.removeprefix(b"image/").decode(errors="replace")
    return {"draw": True} if form == "*" else {"draw": True, "format": form}


def _encode_unless_drawn(request: Request, as_json: Encode, call: Call, answers: list[Any]) -> Result:
    is_drawn = isinstance(answers[0], Picture)
    return (_picture_encoder(request, is_one=as_json is _encode_one) if is_drawn else as_json)(call, answers)


def _encode_one(call: Call, answers: list[Any]) -> Result:
    return _reply(answers[0])


def _encode_predictions(call: Call, answers: list[Any]) -> Result:
    return _reply({"predictions": answers})


def _encode_value(call: Call, answers: list[Any]) -> Result:
    """Encodes with `to_json`, because the value may hold a NaN that must not become null."""
    return Result(200, [JSON_TYPE], to_json(answers[0]) + b"\n")


def _encode_values(call: Call, answers: list[Any]) -> Result:
    return _encode_value(call, [{"predictions": answers}])


def _encode_outputs(call: Call, answers: list[Tensors]) -> Result:
    return Result(200, [JSON_TYPE], write_json({"outputs": answers[0]}, _to_json))


def _encode_npz(call: Call, answers: list[Tensors]) -> Result:
    return Result(200, [(b"content-type", NPZ_TYPE)], write_npz(answers[0]))


def _encode_rows(rows_in_each: int, call: Call, answers: list[Tensors]) -> Result:
    rows = as_rows(answers, rows_in_each, lambda name, array: to_value(array))
    return Result(200, [JSON_TYPE], write_json({"predictions": rows}, _to_json))
