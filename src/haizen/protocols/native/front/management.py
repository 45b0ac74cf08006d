"""/api/v1: endpoints, keys, jobs and devices. docs/deploy/endpoints.md lists the routes."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import msgspec

from haizen.core import strict
from haizen.core.errors import BadInput, SetupError
from haizen.core.messages import JSON_TYPE, Result, error_result
from haizen.core.specs import Config, Declaration, NewJob, NewKey, NewVersion, TrafficChange
from haizen.server.control import changes
from haizen.server.control.compatibility import Compare, first_conflict
from haizen.server.control.control import Control
from haizen.server.control.views import endpoint_view, job_view
from haizen.server.state import keys
from haizen.server.transport.bodies import BodyReader
from haizen.server.transport.calls import HttpCall, Routes
from haizen.server.transport.routing import Route

T = TypeVar("T")
Devices = Callable[[], Awaitable[dict[str, Any]]]  # Asks a fleet's broker, which is the edge layer's work.


class _Rollback(msgspec.Struct):
    to: str | int = ""


class _Force(msgspec.Struct):
    force: bool


def config_schema() -> dict[str, Any]:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **msgspec.json.schema(Config)}


async def _read(call: HttpCall, kind: type[T]) -> T:
    return strict.convert(await call.json(dict[str, Any]), kind)


async def _read_with_force(call: HttpCall, kind: type[T]) -> tuple[T, Compare | None]:
    """`force` is about this one change, so it is no part of what is stored."""
    given = await call.json(dict[str, Any])
    force = strict.convert({"force": given.pop("force", False)}, _Force).force
    return strict.convert(given, kind), None if force else first_conflict


class Management:
    def __init__(self, control: Control, devices: Devices | None) -> None:
        self._control, self._rollouts, self._jobs = control, control.rollouts, control.jobs
        self._devices = devices

    def routes(self) -> list[Route]:
        route = Routes(BodyReader(self._control.server.limits), error_result, "manage")
        looking_up = self._control.looking_up
        table: list[tuple[str, str, Callable[[HttpCall], Awaitable[Any]]]] = [
            ("GET", "schema", self._schema),
            ("GET", "endpoints", self._list),
            ("GET", "endpoints/{name}", looking_up(self._describe)),
            ("PUT", "endpoints/{name}", self._declare),
            ("DELETE", "endpoints/{name}", self._undeploy),
            ("POST", "endpoints/{name}/versions", self._deploy),
            ("DELETE", "endpoints/{name}/versions/{version}", self._remove_version),
            ("POST", "endpoints/{name}/traffic", self._traffic),
            ("POST", "endpoints/{name}/rollback", self._rollback),
            ("GET", "endpoints/{name}/logs", self._logs),
            ("GET", "keys", self._list_keys),
            ("POST", "keys", self._create_key),
            ("DELETE", "keys/{name}", self._revoke_key),
            ("GET", "jobs", self._list_jobs),
            ("POST", "jobs", self._create_job),
            ("GET", "jobs/{id}", looking_up(self._describe_job)),
            ("POST", "jobs/{id}/cancel", self._cancel_job),
            ("POST", "jobs/{id}/resume", self._resume_job),
            ("DELETE", "jobs/{id}", self._delete_job),
            ("GET", "devices", self._list_devices),
        ]
        return [route(method, f"/api/v1/{path}", _as_json(answer)) for method, path, answer in table]

    def _view(self, name: str) -> dict[str, Any]:
        return endpoint_view(self._rollouts, name, self._control.models.source_of(name))

    async def _changed(self, call: HttpCall, change: Callable[[str], Awaitable[object]]) -> Any:
        await self._control.change(lambda: change(call.parts["name"]))
        return self._view(call.parts["name"])

    async def _schema(self, call: HttpCall) -> Any:
        return config_schema()

    async def _list(self, call: HttpCall) -> Any:
        names = sorted({*self._rollouts.records, *self._control.server.endpoints})
        return {"endpoints": list(map(self._view, names))}

    async def _describe(self, call: HttpCall) -> Any:
        return self._view(call.parts["name"])

    async def _declare(self, call: HttpCall) -> Any:
        declaration, compare = await _read_with_force(call, Declaration)
        return await self._changed(
            call, lambda name: self._rollouts.declare(name, declaration, compare=compare)
        )

    async def _deploy(self, call: HttpCall) -> Any:
        wish, compare = await _read_with_force(call, NewVersion)
        record = await self._control.change(lambda: self._rollouts.deploy(call.parts["name"], wish, compare))
        return self._view(record.name) | {"deployed": record.last_number}

    async def _undeploy(self, call: HttpCall) -> Any:
        await self._control.change(lambda: self._rollouts.undeploy(call.parts["name"]))
        return {"name": call.parts["name"]}

    async def _edit(
        self, call: HttpCall, edit: Callable[..., Any], argument: object, compare: Compare | None = None
    ) -> Any:
        return await self._changed(
            call, lambda name: self._rollouts.change(name, lambda r: edit(r, argument), compare=compare)
        )

    async def _remove_version(self, call: HttpCall) -> Any:
        return await self._edit(call, changes.removed, call.parts["version"])

    async def _traffic(self, call: HttpCall) -> Any:
        return await self._edit(call, changes.retrafficked, *await _read_with_force(call, TrafficChange))

    async def _rollback(self, call: HttpCall) -> Any:
        # Going back is how a forced deploy is undone, so it is never refused for what it takes.
        return await self._edit(call, changes.rolled_back, str((await _read(call, _Rollback)).to))

    async def _logs(self, call: HttpCall) -> Any:
        name, logs = call.parts["name"], self._control.server.logs
        given = {"after": "0", "lines": "100"} | call.parameters
        if not all(text.isascii() and text.isdigit() and len(text) < 19 for text in given.values()):
            raise BadInput("after and lines must be whole numbers")
        if name not in logs and not self._rollouts.exists(name):
            self._rollouts.record(name)
        return {"lines": logs.read(name, int(given["after"]), int(given["lines"]))}

    async def _list_keys(self, call: HttpCall) -> Any:
        return {"keys": keys.list_keys(self._control.store)}

    async def _create_key(self, call: HttpCall) -> Any:
        created = await keys.create_key(self._control.store, await _read(call, NewKey))
        self._control.keys.refresh()
        return created

    async def _revoke_key(self, call: HttpCall) -> Any:
        revoked = await keys.revoke_key(self._control.store, call.parts["name"])
        self._control.keys.refresh()
        return revoked

    async def _list_jobs(self, call: HttpCall) -> Any:
        return {"jobs": list(map(job_view, self._jobs.records.values()))}

    async def _create_job(self, call: HttpCall) -> Any:
        wish = await _read(call, NewJob)
        return job_view(await self._control.change(lambda: self._control.start_job(wish)))

    async def _describe_job(self, call: HttpCall) -> Any:
        return job_view(self._jobs.record(call.parts["id"]))

    async def _cancel_job(self, call: HttpCall) -> Any:
        return job_view(await self._jobs.cancel(call.parts["id"]))

    async def _resume_job(self, call: HttpCall) -> Any:
        return job_view(await self._jobs.resume(call.parts["id"]))

    async def _delete_job(self, call: HttpCall) -> Any:
        await self._jobs.delete(call.parts["id"])
        return {"id": call.parts["id"]}

    async def _list_devices(self, call: HttpCall) -> Any:
        return await self._devices() if self._devices else {"fleet": None, "broker": None, "devices": []}


def _as_json(answer: Callable[[HttpCall], Awaitable[Any]]) -> Callable[[HttpCall], Awaitable[Result]]:
    async def reply(call: HttpCall) -> Result:
        try:
            value = await answer(call)
        except SetupError as error:  # A model that will not load is the caller's to mend.
            return error_result(error)._replace(status=400)
        return Result(200, [JSON_TYPE, (b"cache-control", b"no-store")], msgspec.json.encode(value) + b"\n")

    return reply
