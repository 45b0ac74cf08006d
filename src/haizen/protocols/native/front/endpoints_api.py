"""The routes of /api/v1/endpoints, except those that add a model. They need only endpoint records."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import msgspec

from haizen.core import strict
from haizen.core.errors import BadInput, SetupError
from haizen.core.messages import JSON_TYPE, Result, error_result
from haizen.core.specs import TrafficChange
from haizen.server.control import changes
from haizen.server.control.compatibility import Compare, first_conflict
from haizen.server.control.rollouts import Rollouts
from haizen.server.control.views import endpoint_names, endpoint_view
from haizen.server.scheduler.server import Server
from haizen.server.transport.bodies import BodyReader
from haizen.server.transport.calls import HttpCall, Routes
from haizen.server.transport.routing import Route

T = TypeVar("T")
Answer = Callable[[HttpCall], Awaitable[Any]]
Table = dict[tuple[str, str], Answer]  # The key is the method and the path under /api/v1.
# A RunChange runs a change to completion, even if the client disconnects.
RunChange = Callable[[Callable[[], Awaitable[Any]]], Awaitable[Any]]


class _Rollback(msgspec.Struct):
    to: str | int = ""


class _Force(msgspec.Struct):
    force: bool


async def read(call: HttpCall, kind: type[T]) -> T:
    return strict.convert(await call.json(dict[str, Any]), kind)


async def read_with_force(call: HttpCall, kind: type[T]) -> tuple[T, Compare | None]:
    """Reads the body without `force`, which applies to this one change and is not stored.

    Also returns the compatibility check to apply, which is None if the change is forced.
    """
    given = await call.json(dict[str, Any])
    force = strict.convert({"force": given.pop("force", False)}, _Force).force
    return strict.convert(given, kind), None if force else first_conflict


def api_routes(server: Server, table: Table) -> list[Route]:
    route = Routes(BodyReader(server.limits), error_result, "manage")
    return [route(method, f"/api/v1/{path}", _as_json(answer)) for (method, path), answer in table.items()]


class EndpointsApi:
    def __init__(self, rollouts: Rollouts, run_change: RunChange) -> None:
        self._rollouts, self._records, self._run_change = rollouts, rollouts.records, run_change

    def table(self) -> Table:
        return {
            ("GET", "endpoints"): self._list,
            ("GET", "endpoints/{name}"): self._describe,
            ("DELETE", "endpoints/{name}"): self._undeploy,
            ("DELETE", "endpoints/{name}/versions/{version}"): self._remove_version,
            ("POST", "endpoints/{name}/traffic"): self._traffic,
            ("POST", "endpoints/{name}/rollback"): self._rollback,
            ("GET", "endpoints/{name}/logs"): self._logs,
        }

    async def _list(self, call: HttpCall) -> Any:
        return {"endpoints": [endpoint_view(self._records, name) for name in endpoint_names(self._records)]}

    async def _describe(self, call: HttpCall) -> Any:
        return endpoint_view(self._records, call.parts["name"])

    async def _undeploy(self, call: HttpCall) -> Any:
        await self._run_change(lambda: self._rollouts.undeploy(call.parts["name"]))
        return {"name": call.parts["name"]}

    async def _edit(
        self, call: HttpCall, edit: Callable[..., Any], argument: object, compare: Compare | None = None
    ) -> Any:
        name = call.parts["name"]
        await self._run_change(lambda: self._rollouts.change(name, lambda r: edit(r, argument), compare))
        return await self._describe(call)

    async def _remove_version(self, call: HttpCall) -> Any:
        return await self._edit(call, changes.removed, call.parts["version"])

    async def _traffic(self, call: HttpCall) -> Any:
        return await self._edit(call, changes.retrafficked, *await read_with_force(call, TrafficChange))

    async def _rollback(self, call: HttpCall) -> Any:
        # A rollback skips the compatibility check, since it is how a forced deploy is undone.
        return await self._edit(call, changes.rolled_back, str((await read(call, _Rollback)).to))

    async def _logs(self, call: HttpCall) -> Any:
        name, logs = call.parts["name"], self._records.server.logs
        given = {"after": "0", "lines": "100"} | call.parameters
        if not all(text.isascii() and text.isdigit() and len(text) < 19 for text in given.values()):
            raise BadInput("after and lines must be whole numbers")
        if name not in logs and name not in endpoint_names(self._records):
            raise self._records.unknown(name)
        return {"lines": logs.read(name, int(given["after"]), int(given["lines"]))}


def _as_json(answer: Callable[[HttpCall], Awaitable[Any]]) -> Callable[[HttpCall], Awaitable[Result]]:
    async def reply(call: HttpCall) -> Result:
        try:
            value = await answer(call)
        except SetupError as error:  # A model that will not load is the caller's error.
            return error_result(error)._replace(status=400)
        return Result(200, [JSON_TYPE, (b"cache-control", b"no-store")], msgspec.json.encode(value) + b"\n")

    return reply
