"""The management API's calls, whether they come over HTTP or gRPC."""

import asyncio
import json
import marshal
from typing import Any, NamedTuple

from msgspec import Struct

from haizen.core.errors import HaizenError
from haizen.core.messages import Request
from haizen.host.log import log
from haizen.platforms.torchserve import store
from haizen.platforms.torchserve.archive import Count
from haizen.platforms.torchserve.errors import Refusal
from haizen.platforms.torchserve.front.model import RegisteredModel, Registration
from haizen.platforms.torchserve.front.registry import Registry
from haizen.platforms.torchserve.front.settings import MAX_WORKERS, ModelSettings, Workers
from haizen.platforms.torchserve.front.startup import Startup
from haizen.platforms.torchserve.messages import CODEC, NAMED_INPUTS

_MAX_PAGE = 100


class Status(NamedTuple):
    text: str
    code: int = 200


_IN_PROGRESS = Status("Processing worker updates...", 202)


class RegisterCall(Struct, frozen=True):
    url: str = ""
    model_name: str = ""
    handler: str = ""
    runtime: str = ""
    batch_size: Count = 0
    max_batch_delay: Count = 0
    initial_workers: Workers | None = None
    response_timeout: Count = 0
    startup_timeout: Count = 0
    synchronous: bool = True
    s3_sse_kms: bool = False


def page_of(key: str, every: list[Any], limit: int, first: int) -> dict[str, Any]:
    limit, first = limit if 0 <= limit <= _MAX_PAGE else _MAX_PAGE, max(first, 0)
    page = every[first : first + limit]
    return ({"nextPageToken": str(first + limit)} if len(page) == limit else {}) | {key: page}


class Management:
    def __init__(self, registry: Registry, startup: Startup) -> None:
        self.registry, self._startup = registry, startup

    def list_models(self, limit: int, first: int) -> dict[str, Any]:
        every = [{"modelName": each.name, "modelUrl": each.order.url} for each in self.registry.defaults()]
        return page_of("models", every, limit, first)

    async def describe(self, name: str, version: str, is_customized: bool) -> list[dict[str, Any]]:
        models = self.registry.versions_of(name) if version == "all" else [self.registry.find(name, version)]
        return [
            model.describe() | (await _own_description(model) if is_customized else {}) for model in models
        ]

    async def register(self, call: RegisterCall) -> Status:
        """Registers a model. The registration completes even if the client disconnects."""
        if not call.url:
            raise Refusal(400, "BadRequest", "Parameter url is required.")
        if call.runtime.lower() not in ("", "python", "python3"):
            raise Refusal(400, "BadRequest", f"Invalid RuntimeType value: {call.runtime}")
        if call.s3_sse_kms:
            log.warning("a registration sets s3_sse_kms, and haizen does not act on it")
        model = await self.registry.server.to_its_end(self.registered(call))
        count = model.settings.min_workers or 0
        done = f'Model "{model.name}" Version: {model.version} registered with {count} initial workers'
        if not count:
            return Status(f"{done}. Use scale workers API to add workers for the model.")
        return Status(done) if call.synchronous else _IN_PROGRESS

    async def registered(self, call: RegisterCall) -> RegisteredModel:
        asked = ModelSettings(
            min_workers=call.initial_workers,
            batch_size=call.batch_size,
            max_batch_delay=call.max_batch_delay,
            response_timeout=call.response_timeout,
            startup_timeout=call.startup_timeout,
            handler=call.handler,
        )
        order = Registration(call.url, call.model_name, asked)
        try:
            model = self.registry.add(order, await self.registry.fetch(order))
        except Refusal as error:
            shown = store.shown(call.url)
            log.error(f"{shown!r} cannot be registered: {str(error).replace(call.url, shown)}")
            raise
        scaling = self.registry.scale(model, model.settings.min_workers or 0, model.settings.max_workers or 0)
        if call.synchronous and (failure := await scaling):
            await self.registry.remove(model)
            self.registry.note_failure(model.name, call.url, "starting", failure)
            raise failure
        self._startup.forget_failure(model.name, model.version)
        return model

    async def scale(self, name: str, version: str, least: int, most: int, is_synchronous: bool) -> Status:
        if most < least:
            raise Refusal(400, "BadRequest", "max_worker cannot be less than min_worker.")
        model = self.registry.find(name, version)
        if not 0 <= least <= MAX_WORKERS:
            raise Refusal(400, "BadRequest", f"min_worker must be from 0 to {MAX_WORKERS}.")
        scaling = self.registry.scale(model, least, most)
        if not is_synchronous:
            return _IN_PROGRESS
        if failure := await asyncio.shield(scaling):
            raise failure
        return Status(f"Workers scaled to {least} for model: {name}" + (version and f", version: {version}"))

    def set_default(self, name: str, version: str) -> Status:
        model = next((each for each in self.registry.versions_of(name) if each.version == version), None)
        if model is None:
            raise Refusal(
                404, "ModelVersionNotFound", f"Model version {version} does not exist for model {name}"
            )
        self.registry.set_default(model)
        return Status(f'Default version successfully updated for model "{name}" to "{version}"')

    def forget_failure(self, name: str, version: str = "") -> bool:
        """Forgets a model that failed at startup and is no longer wanted. Returns whether it had failed."""
        if had_failed := self._startup.forget_failure(name, version):
            self.registry.forget_failure(name)
        return had_failed

    async def unregister(self, name: str, version: str) -> Status:
        done = Status(f'Model "{name}" unregistered')
        try:
            model = self.registry.find(name, version)
        except Refusal:
            if self.forget_failure(name, version):
                return done
            raise
        if model is self.registry.find(name) and len(self.registry.versions_of(name)) > 1:
            raise Refusal(403, "InvalidModelVersion", f"Cannot remove default version for model {name}")
        await self.registry.server.to_its_end(self.registry.remove(model))
        return done


async def _own_description(model: RegisteredModel) -> dict[str, Any]:
    request = Request(marshal.dumps({}), [(b"describe", b"True"), (NAMED_INPUTS, b"")], codec=CODEC)
    try:
        result = await model.deployment.submit(request, model.settings.response_timeout).result
    except HaizenError:
        return {}
    if result.rest:
        result.rest.close()
    try:
        value = json.loads(result.body)
    except ValueError:
        value = result.body.decode(errors="replace")
    return {"customizedMetadata": value} if result.status < 300 and value is not None else {}
