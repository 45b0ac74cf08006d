"""/api/v1: endpoints, keys, jobs and devices. docs/deploy/endpoints.md lists the routes."""

from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

from haizen.core.specs import Config, Declaration, NewJob, NewKey, NewVersion
from haizen.protocols.native.front.endpoints_api import EndpointsApi, api_routes, read, read_with_force
from haizen.server.control.control import Control
from haizen.server.control.views import endpoint_view, job_view
from haizen.server.state import keys
from haizen.server.transport.calls import HttpCall
from haizen.server.transport.routing import Route

# A Devices function lists a fleet's devices. It is passed in, since asking a broker belongs to `deploy.edge`.
Devices = Callable[[], Awaitable[dict[str, Any]]]


def config_schema() -> dict[str, Any]:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **msgspec.json.schema(Config)}


class Management:
    def __init__(self, control: Control, devices: Devices | None) -> None:
        self._control, self._rollouts, self._jobs = control, control.rollouts, control.jobs
        self._devices = devices

    def routes(self) -> list[Route]:
        table = EndpointsApi(self._rollouts, self._control.change).table() | {
            ("GET", "schema"): self._schema,
            ("PUT", "endpoints/{name}"): self._declare,
            ("POST", "endpoints/{name}/versions"): self._deploy,
            ("GET", "keys"): self._list_keys,
            ("POST", "keys"): self._create_key,
            ("DELETE", "keys/{name}"): self._revoke_key,
            ("GET", "jobs"): self._list_jobs,
            ("POST", "jobs"): self._create_job,
            ("GET", "jobs/{id}"): self._describe_job,
            ("POST", "jobs/{id}/cancel"): self._cancel_job,
            ("POST", "jobs/{id}/resume"): self._resume_job,
            ("DELETE", "jobs/{id}"): self._delete_job,
            ("GET", "devices"): self._list_devices,
        }
        for path in ("endpoints/{name}", "jobs/{id}"):
            table["GET", path] = self._control.looking_up(table["GET", path])
        return api_routes(self._control.server, table)

    async def _schema(self, call: HttpCall) -> Any:
        return config_schema()

    async def _declare(self, call: HttpCall) -> Any:
        name, (declaration, compare) = call.parts["name"], await read_with_force(call, Declaration)
        await self._control.change(lambda: self._rollouts.declare(name, declaration, compare=compare))
        return endpoint_view(self._control.records, name)

    async def _deploy(self, call: HttpCall) -> Any:
        name, (requested, compare) = call.parts["name"], await read_with_force(call, NewVersion)
        record = await self._control.change(lambda: self._rollouts.deploy(name, requested, compare))
        return endpoint_view(self._control.records, name) | {"deployed": record.last_number}

    async def _list_keys(self, call: HttpCall) -> Any:
        return {"keys": keys.list_keys(self._control.store)}

    async def _create_key(self, call: HttpCall) -> Any:
        created = await keys.create_key(self._control.store, await read(call, NewKey))
        self._control.keys.refresh()
        return created

    async def _revoke_key(self, call: HttpCall) -> Any:
        revoked = await keys.revoke_key(self._control.store, call.parts["name"])
        self._control.keys.refresh()
        return revoked

    async def _list_jobs(self, call: HttpCall) -> Any:
        return {"jobs": list(map(job_view, self._jobs.records.values()))}

    async def _create_job(self, call: HttpCall) -> Any:
        requested = await read(call, NewJob)
        return job_view(await self._control.change(lambda: self._control.start_job(requested)))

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
