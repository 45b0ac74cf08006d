"""The management API over HTTP."""

from collections.abc import Callable
from typing import Any

import msgspec

from haizen.core.errors import BadInput
from haizen.core.messages import Result, header
from haizen.platforms.torchserve.errors import Refusal, reply
from haizen.platforms.torchserve.front.api_description import (
    describe_management,
    description_route,
    root_route,
)
from haizen.platforms.torchserve.front.gate import (
    Answer,
    Visit,
    no_such_method,
    no_such_route,
)
from haizen.platforms.torchserve.front.management import Management, RegisterCall, Status, page_of
from haizen.platforms.torchserve.front.tokens import Tokens
from haizen.platforms.torchserve.front.workflows import Workflows
from haizen.serialization.text import parse_json


class ManagementRoutes:
    def __init__(self, management: Management, workflows: Workflows, takes_models: bool) -> None:
        self._registered = workflows
        self._management, self._takes_models = management, takes_models

    def paths(self) -> dict[str, Answer]:
        versions = ("/models/{name}", "/models/{name}/{version}", "/models/{name}/{version}/{action}")
        return {
            "/": root_route(describe_management()),
            "/api-description": description_route(describe_management()),
            "/models": self._models,
            **dict.fromkeys(versions, self._model),
            "/workflows": self._workflows,
            "/workflows/{name}": self._workflow,
        }

    async def _models(self, visit: Visit) -> Result:
        if visit.method == "GET":
            query = dict(visit.query())
            return reply(
                self._management.list_models(
                    _number(query, "limit", 100), _number(query, "next_page_token", 0)
                )
            )
        if visit.method == "POST" and self._takes_models:
            return _said(await self._management.register(_register_call(visit)))
        raise no_such_method()

    async def _model(self, visit: Visit) -> Result:
        name, version, query = visit.part("name"), visit.part("version"), dict(visit.query())
        if visit.method == "GET":
            return reply(await self._management.describe(name, version, _is_true(query, "customized")))
        if visit.method == "PUT" and visit.part("action") == "set-default":
            return _said(self._management.set_default(name, version))
        if visit.part("action"):
            raise no_such_route()
        if visit.method == "PUT":
            least = _number(query, "min_worker", 1, _refuse)
            most = _number(query, "max_worker", least, _refuse)
            return _said(
                await self._management.scale(name, version, least, most, _is_true(query, "synchronous"))
            )
        if visit.method == "DELETE" and self._takes_models:
            return _said(await self._management.unregister(name, version))
        raise no_such_method()

    async def _workflows(self, visit: Visit) -> Result:
        query = dict(visit.query())
        if visit.method == "GET":
            limit, first = _number(query, "limit", 100), _number(query, "next_page_token", 0)
            return reply(page_of("workflows", self._registered.listed(), limit, first))
        if visit.method != "POST":
            raise no_such_method()
        name = await self._registered.register(query.get("url", ""), query.get("workflow_name", ""))
        return _said(Status(f"Workflow {name} has been registered and scaled successfully."))

    async def _workflow(self, visit: Visit) -> Result:
        name = visit.part("name")
        if visit.method == "GET":
            return reply(self._registered.describe(name))
        if visit.method != "DELETE":
            raise no_such_method()
        await self._registered.unregister(name)
        return _said(Status(f'Workflow "{name}" unregistered'))


def rotation(tokens: Tokens) -> Answer:
    async def rotate(visit: Visit) -> Result:
        kind = dict(visit.query()).get("type")
        if kind not in ("management", "inference"):
            raise Refusal(400, "BadRequest", "Parameter type must be management or inference.")
        tokens.rotate("management" if kind == "management" else "inference")
        return Result(200, [], b"\n")

    return rotate


def _said(status: Status) -> Result:
    return reply({"status": status.text}, status.code)


def _refuse(key: str) -> None:
    raise Refusal(400, "BadRequest", f"Parameter {key} must be a whole number.")


def _number(
    query: dict[str, str], key: str, default: int, if_wrong: Callable[[str], None] = lambda key: None
) -> int:
    try:
        return int(query.get(key) or default)
    except ValueError:
        if_wrong(key)
        return default


def _is_true(query: dict[str, str], key: str) -> bool:
    return query.get(key, "").lower() == "true"


def _register_call(visit: Visit) -> RegisterCall:
    given: Any = dict(visit.query())
    if visit.body and b"json" in header(visit.exchange.headers, b"content-type").lower():
        in_the_body = parse_json(visit.body)
        if not isinstance(in_the_body, dict):
            raise BadInput("the body must be a JSON object")
        given |= in_the_body
    given = {key: value for key, value in given.items() if value not in ("", None)}
    for key in given.keys() & {"synchronous", "s3_sse_kms"}:
        given[key] = str(given[key]).lower() == "true"
    try:
        return msgspec.convert(given, RegisterCall, strict=False)
    except msgspec.ValidationError as error:
        raise BadInput(str(error).replace("`$.", "`")) from None
