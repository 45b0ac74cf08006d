"""The OpenAPI document, from each model's own description."""

from haizen.core.modality import modality_named
from haizen.core.predictor import Description, Signature
from haizen.core.task_schema import BINARY, ENCODED_FILE, STRING, Schema, array_of, object_of
from haizen.core.tensor_view import tensor_schema, tensors_schema
from haizen.core.version import __version__
from haizen.server.scheduler.server import Server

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
    error = object_of(error=object_of(code=STRING, message=STRING))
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
    if signature.schema.picture != "never":
        answer["content"] |= {"image/*": {"schema": BINARY}}
    graph, bodies = description.signatures[-1], modality_named(signature.takes).bodies(signature)
    return {
        "summary": f"{name}: {signature.takes} in, {signature.gives} out ({description.build})",
        "description": _ROWS
        if signature.takes == "rows"
        else f"Graph inputs: {', '.join(map(str, graph.inputs))}. "
        f"Outputs: {', '.join(map(str, graph.outputs))}.",
        "parameters": _parameters(description),
        "requestBody": {
            "required": True,
            "content": {kind: {"schema": schema} for kind, schema in bodies.items()},
        },
        "responses": {"200": answer} | responses,
    }


def _code_operation(name: str, description: Description, errors: Schema) -> Schema:
    signature, schemas = description.signatures[0], description.schemas
    if signature.takes == "request":
        bodies, answers, optional = {"*/*": BINARY}, {"*/*": BINARY}, {}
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
    by_name = object_of(**schemas["parameters"]) | {"required": schemas["required"]}
    bare = schemas["parameters"][first.name]
    is_whole_body = first.takes == "object" and len(signature.parameters) == 1
    one = [bare] if is_whole_body else [by_name, bare]
    bodies = {"application/json": {"anyOf": [*one, object_of(instances=array_of({"anyOf": one}))]}}
    files = {each.name: BINARY for each in signature.parameters if each.takes in ("image", "bytes", "array")}
    raw = {"text": "text/plain", "array": "application/x-npy"}.get(first.takes, "application/octet-stream")
    if first.name in files or first.takes == "text":
        bodies[raw] = files.get(first.name, STRING)
    return bodies | {"multipart/form-data": by_name | {"properties": schemas["parameters"] | files}}


def _function_answers(signature: Signature, answer: Schema) -> dict[str, Schema]:
    raw = {}
    if "contentEncoding" in answer:
        raw = {answer.get("contentMediaType", "application/octet-stream"): BINARY}
    elif answer.get("type") == "string":
        raw = {"text/plain": STRING}
    if signature.gives == "stream":
        return (raw or {"application/x-ndjson": answer}) | {"text/event-stream": STRING}
    return raw | {"application/json": {"anyOf": [answer, object_of(predictions=array_of({}))]}}


def _parameters(description: Description) -> list[Schema]:
    names = [signature.name for signature in description.signatures]
    parameters = [
        ("signature", "query", f"One of: {', '.join(names)}", {"enum": names, "default": names[0]}),
        ("X-Request-Timeout", "header", "Seconds to wait at most", {"type": "number", "exclusiveMinimum": 0}),
    ]
    own = description.signatures[0].schema.parameters
    parameters[:0] = [(each.name, "query", each.meaning, each.schema) for each in own]
    return [dict(zip(("name", "in", "description", "schema"), each, strict=True)) for each in parameters]


def _answer(signature: Signature) -> Schema:
    if signature.takes == "rows" and signature.gives == "value":
        value = tensor_schema(signature.outputs[0], skip=1) if signature.outputs else {}
        return {"anyOf": [value, object_of(predictions=array_of(value))]}
    if signature.gives == "tensors":
        return {
            "anyOf": [
                object_of(outputs=tensors_schema(signature.outputs)),
                object_of(predictions=array_of({})),
            ]
        }
    schema = signature.schema
    forms = [schema.answer, *[ENCODED_FILE] * (schema.picture == "on request")]
    one = {"anyOf": forms} if forms[1:] else forms[0]
    return {"anyOf": [*forms, object_of(predictions=array_of(one))]}
