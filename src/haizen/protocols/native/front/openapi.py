"""The OpenAPI document, from each model's own description."""

from typing import Any

from haizen.core.columns import Column
from haizen.core.predictor import Description, Signature
from haizen.core.tensors import TensorSpec
from haizen.core.version import __version__
from haizen.server.scheduler.server import Server

Schema = dict[str, Any]

_STRING: Schema = {"type": "string"}
_BINARY: Schema = {"type": "string", "format": "binary"}
_SHARE: Schema = {"type": "number", "minimum": 0, "maximum": 1}
_ROWS = "A row is an object by column name, or a list in the columns' order. null is a missing value."
_ERRORS = {
    "400": "The input is malformed",
    "401": "The key is missing, unknown, expired or revoked",
    "403": "The key is not for this endpoint",
    "413": "The input is over a limit",
    "415": "The input is of a kind that the model does not take",
    "429": "The queue is full, or the key is over its rate",
    "500": "The model failed",
    "503": "The model is not ready",
    "504": "The deadline passed",
}
_OTHER_ROUTES = {
    "/health/live": "200 while the server runs",
    "/health/ready": "200 when every model can answer, and otherwise 503",
    "/metrics": "Prometheus metrics",
}


def openapi(server: Server) -> Schema:
    paths: Schema = {}
    components: Schema = {}
    for name, endpoint in server.visible().items():
        description = endpoint.deployment.description
        operation = _operation(name, description)
        components |= description.schemas.get("components", {}) if description else {}
        if len(server.endpoints) == 1:
            paths["/predict"] = {"post": operation}
        paths[f"/predict/{name}"] = {"post": operation}
    for path, summary in _OTHER_ROUTES.items():
        paths[path] = {"get": {"summary": summary, "responses": {"200": {"description": "OK"}}}}
    error = _object(error=_object(code=_STRING, message=_STRING))
    return {
        "openapi": "3.1.0",
        "info": {"title": "haizen", "version": __version__},
        "paths": paths,
        "components": {"schemas": components | {"Error": error}},
    }


def _operation(name: str, description: Description | None) -> Schema:
    error = {"application/json": {"schema": {"$ref": "#/components/schemas/Error"}}}
    responses = {status: {"description": meaning, "content": error} for status, meaning in _ERRORS.items()}
    if description is None:
        return {"summary": f"{name} is still being prepared", "responses": responses}
    signature = description.signatures[0]
    if signature.takes in ("arguments", "request"):
        return _code_operation(name, description, responses)
    answer: Schema = {
        "description": "The answer",
        "content": {"application/json": {"schema": _answer(signature)}},
    }
    if signature.gives in ("image", "boxes"):
        answer["content"] |= {"image/*": {"schema": _BINARY}}
    graph = description.signatures[-1]
    return {
        "summary": f"{name}: {signature.takes} in, {signature.gives} out ({description.build})",
        "description": _ROWS
        if signature.takes == "rows"
        else f"Graph inputs: {', '.join(map(str, graph.inputs))}. "
        f"Outputs: {', '.join(map(str, graph.outputs))}.",
        "parameters": _parameters(description),
        "requestBody": {
            "required": True,
            "content": {kind: {"schema": schema} for kind, schema in _bodies(signature).items()},
        },
        "responses": {"200": answer} | responses,
    }


def _code_operation(name: str, description: Description, errors: Schema) -> Schema:
    signature, schemas = description.signatures[0], description.schemas
    if signature.takes == "request":
        bodies, answers, optional = {"*/*": _BINARY}, {"*/*": _BINARY}, {}
    else:
        bodies, answers = (
            _function_bodies(signature, schemas),
            _function_answers(signature, schemas["answer"]),
        )
        optional = dict(list(schemas["parameters"].items())[1:])
    return {
        "summary": f"{name} ({description.build})",
        "description": schemas.get("documentation", ""),
        "parameters": [
            {"name": key, "in": "query", "description": "Or by name in the body", "schema": schema}
            for key, schema in optional.items()
        ],
        "requestBody": {"content": {kind: {"schema": schema} for kind, schema in bodies.items()}},
        "responses": {
            "200": {"description": "The answer", "content": {k: {"schema": s} for k, s in answers.items()}}
        }
        | errors,
    }


def _function_bodies(signature: Signature, schemas: Schema) -> dict[str, Schema]:
    first = signature.parameters[0]
    by_name = _object(**schemas["parameters"]) | {"required": schemas["required"]}
    bare = schemas["parameters"][first.name]
    is_whole_body = first.takes == "object" and len(signature.parameters) == 1
    one = [bare] if is_whole_body else [by_name, bare]
    bodies = {"application/json": {"anyOf": [*one, _object(instances=_array({"anyOf": one}))]}}
    files = {each.name: _BINARY for each in signature.parameters if each.takes in ("image", "bytes", "array")}
    raw = {"text": "text/plain", "array": "application/x-npy"}.get(first.takes, "application/octet-stream")
    if first.name in files or first.takes == "text":
        bodies[raw] = files.get(first.name, _STRING)
    return bodies | {"multipart/form-data": by_name | {"properties": schemas["parameters"] | files}}


def _function_answers(signature: Signature, answer: Schema) -> dict[str, Schema]:
    raw = {}
    if "contentEncoding" in answer:
        raw = {answer.get("contentMediaType", "application/octet-stream"): _BINARY}
    elif answer.get("type") == "string":
        raw = {"text/plain": _STRING}
    if signature.gives == "stream":
        return (raw or {"application/x-ndjson": answer}) | {"text/event-stream": _STRING}
    return raw | {"application/json": {"anyOf": [answer, _object(predictions=_array({}))]}}


def _parameters(description: Description) -> list[Schema]:
    names = [signature.name for signature in description.signatures]
    parameters = [
        ("signature", "query", f"One of: {', '.join(names)}", {"enum": names, "default": names[0]}),
        ("X-Request-Timeout", "header", "Seconds to wait at most", {"type": "number", "exclusiveMinimum": 0}),
    ]
    if description.signatures[0].gives == "classes":
        top_k = {"type": "integer", "minimum": 1, "default": 5}
        parameters.insert(0, ("top_k", "query", "How many classes to return", top_k))
    if description.signatures[0].gives == "boxes":
        parameters[:0] = [
            ("threshold", "query", "The score that a box must exceed", _SHARE),
            ("top_k", "query", "The most boxes to return", {"type": "integer", "minimum": 1}),
            ("draw", "query", "Answer the picture with its boxes drawn", {"type": "boolean"}),
        ]
    return [dict(zip(("name", "in", "description", "schema"), each, strict=True)) for each in parameters]


def _bodies(signature: Signature) -> dict[str, Schema]:
    if signature.takes == "tensors":
        instances = _object(instances=_array(_tensors(signature.inputs, skip=1)))
        either = {"anyOf": [_object(inputs=_tensors(signature.inputs)), instances]}
        return {"application/json": either, "application/x-npy": _BINARY, "application/x-npz": _BINARY}
    if signature.takes == "rows":
        row = _row(signature.columns)
        return {
            "application/json": {"anyOf": [row, _array(row), _object(instances=_array(row))]},
            "text/csv": _STRING,
        }
    if signature.takes == "text":
        either = {"anyOf": [_object(text=_STRING), _object(instances=_array(_STRING))]}
        return {"text/plain": _STRING, "application/json": either}
    encoded = _object(b64={"type": "string", "contentEncoding": "base64"})
    return {
        "application/octet-stream": _BINARY,
        "multipart/form-data": _object(file=_BINARY),
        "application/json": {"anyOf": [encoded, _object(instances=_array(encoded))]},
    }


def _row(columns: tuple[Column, ...]) -> Schema:
    if not columns:
        return {}
    listed = {"type": "array", "prefixItems": list(map(_cell, columns)), "maxItems": len(columns)}
    if not columns[0].name:
        return listed
    required = [each.name for each in columns if each.is_used]
    return {
        "anyOf": [_object(**{each.name: _cell(each) for each in columns}) | {"required": required}, listed]
    }


def _cell(column: Column) -> Schema:
    if column.kind == "value" or not column.is_used:
        return {}
    if not column.takes_unseen:
        return {"enum": [*column.categories, *[None] * column.takes_missing]}
    kind = "string" if column.kind == "text" else column.kind
    return {"type": [kind, "null"] if column.takes_missing else kind}


def _answer(signature: Signature) -> Schema:
    if signature.takes == "rows" and signature.gives == "value":
        value = _tensor(signature.outputs[0], skip=1) if signature.outputs else {}
        return {"anyOf": [value, _object(predictions=_array(value))]}
    if signature.gives == "tensors":
        return {"anyOf": [_object(outputs=_tensors(signature.outputs)), _object(predictions=_array({}))]}
    encoded = _object(b64={"type": "string", "contentEncoding": "base64"})
    if signature.gives == "image":
        return {"anyOf": [encoded, _object(predictions=_array(encoded))]}
    ranked = _object(label=_STRING, index={"type": "integer"}, score={"type": "number"})
    if signature.gives == "boxes":
        box = _array({"type": "number"}) | {"minItems": 4, "maxItems": 4}
        box["description"] = "Left, top, right and bottom, in pixels of the upright picture"
        forms = [_array(_object(**ranked["properties"], box=box)), encoded]
        return {"anyOf": [*forms, _object(predictions=_array({"anyOf": forms}))]}
    one = _array(ranked if signature.gives == "classes" else {"type": "number"})
    return {"anyOf": [one, _object(predictions=_array(one))]}


def _tensors(specs: tuple[TensorSpec, ...], skip: int = 0) -> Schema:
    return _object(**{spec.name: _tensor(spec, skip) for spec in specs})


def _tensor(spec: TensorSpec, skip: int) -> Schema:
    if spec.shape is None:
        return {}
    schema: Schema = {"type": {"object": "string", "bool": "boolean"}.get(spec.dtype, "integer")}
    if spec.dtype.startswith("float"):
        schema = {"anyOf": [{"type": "number"}, {"enum": ["NaN", "Infinity", "-Infinity"]}]}
    for size in reversed(spec.shape[skip:]):
        schema = _array(schema) | ({"minItems": size, "maxItems": size} if size else {})
    return schema


def _object(**properties: Schema) -> Schema:
    return {"type": "object", "properties": properties, "required": list(properties)}


def _array(items: Schema) -> Schema:
    return {"type": "array", "items": items}
