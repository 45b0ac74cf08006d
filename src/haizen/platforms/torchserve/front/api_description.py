"""The OpenAPI documents, and the routes that give them."""

import re
from typing import Any

from haizen.core.messages import Result
from haizen.platforms.torchserve.errors import reply
from haizen.platforms.torchserve.front.gate import Answer, Visit, no_such_method
from haizen.platforms.torchserve.messages import VERSION

# The method, the path, what it does, and its query parameters.
_Row = tuple[str, str, str, str]

_ONE_MODEL = ("post", "/predictions/{model_name}", "Predict with the default version", "")
_INFERENCE: tuple[_Row, ...] = (
    ("get", "/ping", "Whether every start-up model can answer", ""),
    _ONE_MODEL,
    ("post", "/predictions/{model_name}/{model_version}", "Predict with one version", ""),
    ("post", "/explanations/{model_name}", "Explain with the default version", ""),
    ("post", "/explanations/{model_name}/{model_version}", "Explain with one version", ""),
    ("post", "/v1/models/{model_name}:predict", "Predict, at KServe's path", ""),
    ("post", "/v2/models/{model_name}/infer", "Predict, at KServe's v2 path", ""),
    ("get", "/api-description", "This document", ""),
)
_REGISTERING = (
    "url model_name handler runtime batch_size max_batch_delay initial_workers synchronous response_timeout "
    "startup_timeout"
)
_MANAGEMENT: tuple[_Row, ...] = (
    ("get", "/models", "List the models", "limit next_page_token"),
    ("post", "/models", "Register a model", _REGISTERING),
    *(
        row
        for path in ("/models/{model_name}", "/models/{model_name}/{model_version}")
        for row in (
            ("get", path, "Describe a model", "customized"),
            ("put", path, "Set its number of workers", "min_worker max_worker synchronous"),
            ("delete", path, "Unregister it", ""),
        )
    ),
    ("get", "/models/{model_name}/all", "Describe every version", "customized"),
    ("put", "/models/{model_name}/{model_version}/set-default", "Choose the default version", ""),
    ("get", "/api-description", "This document", ""),
)


def describe_inference(model: str | None = None) -> dict[str, Any]:
    if model is None:
        return _document(_INFERENCE)
    method, path, summary, _ = _ONE_MODEL
    return _document(((method, path.replace("{model_name}", model), summary, ""),))


def describe_management() -> dict[str, Any]:
    return _document(_MANAGEMENT)


def description_route(document: dict[str, Any]) -> Answer:
    """Returns the handler of /api-description."""

    async def answer(visit: Visit) -> Result:
        return reply(document)

    return answer


def root_route(document: dict[str, Any]) -> Answer:
    """Returns the handler of /, which answers only OPTIONS."""

    async def answer(visit: Visit) -> Result:
        if visit.method != "OPTIONS":
            raise no_such_method()
        return reply(document)

    return answer


def _document(rows: tuple[_Row, ...]) -> dict[str, Any]:
    text = {"type": "string"}
    error = {"type": "object", "properties": {"code": {"type": "integer"}, "type": text, "message": text}}
    responses = {
        "200": {"description": "OK"},
        "default": {"description": "An error", "content": {"application/json": {"schema": error}}},
    }
    paths: dict[str, dict[str, Any]] = {}
    for method, path, summary, query in rows:
        places = [(name, "path") for name in re.findall(r"\{(\w+)\}", path)] + [
            (n, "query") for n in query.split()
        ]
        parameters = [
            {"name": name, "in": at, "required": at == "path", "schema": text} for name, at in places
        ]
        operation: dict[str, Any] = {"summary": summary, "parameters": parameters, "responses": responses}
        if method == "post" and not query:
            operation["requestBody"] = {"content": {"*/*": {"schema": text | {"format": "binary"}}}}
        paths.setdefault(path, {})[method] = operation
    return {"openapi": "3.0.1", "info": {"title": "TorchServe APIs", "version": VERSION}, "paths": paths}
