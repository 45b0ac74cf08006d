"""`:predict` for a model that takes photos, text, arguments or whole requests. It answers as on /predict."""

import functools
from typing import Any

from haizen.core.errors import BadInput
from haizen.core.messages import JSON_TYPE, Headers, Request, Result, header
from haizen.core.predictor import Call, Signature
from haizen.core.tensor_view import tensor_inputs
from haizen.modalities.conversions import check_instance_count, convert_each
from haizen.modalities.table.row_values import is_table, name_like
from haizen.modalities.tensor_view import are_text_fields, body_of, headers_for_bodies
from haizen.modalities.values import as_file, to_json
from haizen.runtime.codec import Encode
from haizen.serialization.bodies import as_value, check_instances
from haizen.serialization.forms import once_each
from haizen.serialization.text import preview


def decode_instances(value: dict[str, Any], signature: Signature, headers: Headers) -> tuple[Call, Encode]:
    parameters = value.get("parameters") or {}
    if not isinstance(parameters, dict):
        raise BadInput(f"'parameters' must be an object; got {preview(parameters)}")
    given = value["instances"] if "instances" in value else _instances_in(value["inputs"], signature)
    check_instances(given)
    if signature.reads_instances:
        body = to_json({"instances": given} | ({"parameters": parameters} if parameters else {}))
        return Call(signature, [Request(body, [JSON_TYPE, *headers_for_bodies(headers)])], {}), _as_it_is
    instances = convert_each(given, "value", signature)
    if signature.takes == "arguments":
        instances = [once_each([*parameters.items(), *each.items()]) for each in instances]
    elif signature.takes == "request":
        instances = [each._replace(headers=headers_for_bodies(headers) + each.headers) for each in instances]
    key = "predictions" if "instances" in value else "outputs"
    return Call(signature, instances, parameters), functools.partial(_encode, key)


def _instances_in(inputs: Any, signature: Signature) -> Any:
    names, columns = {spec.name for spec in tensor_inputs(signature)}, signature.columns
    if not columns:
        return _rows_of(inputs, names, signature)
    known = [each.name for each in columns if each.name]
    if isinstance(inputs, dict) and len(inputs) == 1 and not name_like(next(iter(inputs)), known):
        (inputs,) = inputs.values()  # A lone key that names no column holds the whole table.
    if isinstance(inputs, dict):
        return _side_by_side(inputs, signature)
    return inputs if is_table(inputs, columns) or len(columns) == 1 else [inputs]


def _side_by_side(columns: dict[str, Any], signature: Signature) -> list[dict[str, Any]]:
    listed = {name: column if isinstance(column, list) else [column] for name, column in columns.items()}
    if len({len(column) for column in listed.values()}) > 1:
        raise BadInput("each of the inputs needs one value for each instance, but their lengths differ")
    check_instance_count(max(map(len, listed.values()), default=0), signature)
    return [dict(zip(listed, row, strict=True)) for row in zip(*listed.values(), strict=True)]


def _rows_of(columns: Any, names: set[str], signature: Signature) -> Any:
    if isinstance(columns, dict) and are_text_fields(columns, signature):
        return _side_by_side(columns, signature)
    if not isinstance(columns, dict) or not columns or not columns.keys() <= names:
        return columns if isinstance(columns, list) else [columns]
    rows = _side_by_side(columns, signature)
    return rows if len(names) > 1 else [row[name] for row in rows for name in names]


def _as_it_is(call: Call, answers: list[Any]) -> Result:
    return Result(200, [JSON_TYPE], body_of(answers[0]))


def _encode(key: str, call: Call, answers: list[Any]) -> Result:
    if call.signature.gives == "reply":
        values = [as_value(body_of(r), header(r.headers, b"content-type") or r.media_type) for r in answers]
    else:
        values = [{"b64": file.data} if (file := as_file(answer)) else answer for answer in answers]
    return Result(200, [JSON_TYPE], to_json({key: values}) + b"\n")
