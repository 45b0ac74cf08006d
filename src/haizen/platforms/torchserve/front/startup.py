"""The models named at the start: load them, say whether they can answer, and keep them in snapshots."""

import asyncio
import time
from pathlib import Path

import msgspec

from haizen.host import cpu
from haizen.host.log import log
from haizen.platforms.torchserve import store
from haizen.platforms.torchserve.errors import Refusal
from haizen.platforms.torchserve.front import snapshots
from haizen.platforms.torchserve.front.configuration import Configuration
from haizen.platforms.torchserve.front.model import RegisteredModel, Registration
from haizen.platforms.torchserve.front.registry import Files, Registry, name_of
from haizen.platforms.torchserve.front.settings import ByNameAndVersion
from haizen.platforms.torchserve.front.startup_models import startup_models


class Startup:
    def __init__(self, registry: Registry, configuration: Configuration) -> None:
        self._registry, self._configuration = registry, configuration
        self._is_done = False
        self._expected: set[str] = set()  # Names whose default version must have a live worker.
        # The key is the name and the version in the snapshot, or "" if the model came from no snapshot.
        self._failed: dict[tuple[str, str], tuple[Registration, str]] = {}
        self._last_trouble: str | None = None

    async def load(self) -> None:
        """Returns once every startup model is registered or has failed. Their workers go on loading."""
        turns = asyncio.Semaphore(cpu.cores())

        async def fetch(order: Registration) -> Files:
            async with turns:
                return await self._registry.fetch(order)

        async with asyncio.TaskGroup() as group:
            fetches = [
                (*each, group.create_task(fetch(each[0]))) for each in startup_models(self._configuration)
            ]
            # They are added in order, since the first version is the default.
            for order, version, fetched in fetches:
                self._add(order, version, await fetched)
        self._is_done = True
        self._registry.on_change = self._on_change
        self.write_snapshot("startup")

    def _add(self, order: Registration, version: str, files: Files) -> None:
        try:
            model = self._registry.add(order, files)
        except Refusal as error:
            name = name_of(order, files.fetched.archive)
            cause = str(error).replace(order.url, store.shown(order.url))
            way_out = "; it is in the snapshot until it is unregistered, or see --ncs" * order.is_restored
            log.error(f"{name} cannot be loaded from {store.shown(order.url)}: {cause}{way_out}")
            if error.status != 409:  # A 409 means that the model is already registered.
                self._failed[name, version] = order, cause
            return
        if order.asked.default_version:
            self._registry.set_default(model)
        if model.workers_wanted:
            self._expected.add(model.name)
        self._registry.scale(model, model.settings.min_workers or 0, model.settings.max_workers or 0)

    def _on_change(self) -> None:
        self._expected &= {model.name for model in self._registry.models}
        self.write_snapshot("snapshot")

    def forget_failure(self, name: str, version: str = "") -> bool:
        """Clears a startup failure once the model is registered or removed. Returns whether it had one."""
        settled = [key for key in self._failed if key[0] == name and (not version or key[1] in ("", version))]
        for key in settled:
            del self._failed[key]
        if settled:
            self._on_change()
        return bool(settled)

    def is_healthy(self) -> bool:
        trouble = self._trouble()
        if trouble != self._last_trouble:
            log.warning(f"/ping is unhealthy: {trouble}" if trouble else "/ping is healthy")
            self._last_trouble = trouble
        return not trouble

    def _trouble(self) -> str | None:
        if not self._is_done:
            return "the start-up models are being unpacked"
        for (name, _), (_, cause) in self._failed.items():
            return f"{name} failed to load: {cause}"
        for model in self._registry.models:
            if not model.deployment.pool.ready and self._must_answer(model):
                return f"{model.name} {model.version} {model.deployment.pool.refusal or 'has no live worker'}"
        return None

    def _must_answer(self, model: RegisteredModel) -> bool:
        if model.order.is_at_startup and model.workers_wanted:
            return True
        since = model.deployment.pool.failing_since
        has_given_out = since is not None and time.monotonic() - since > model.config.max_retry_timeout_in_sec
        return self._registry.find(model.name) is model and (model.name in self._expected or has_given_out)

    def sole_model(self) -> str | None:
        names = {model.name for model in self._registry.models if model.order.is_at_startup}
        return names.pop() if len(names) == 1 else None

    def write_snapshot(self, occasion: str) -> None:
        if self._configuration.remembered is None or not self._is_done:
            return
        models: ByNameAndVersion = {}
        # A model that failed to load stays in the snapshot, since its disk may only have been unmounted.
        for (name, version), (order, _) in self._failed.items():
            if order.is_restored:
                models.setdefault(name, {})[version] = order.asked
        for model in self._registry.models:
            is_default = self._registry.find(model.name) is model
            entry = msgspec.structs.replace(
                model.settings, default_version=is_default, mar_name=_mar_name(model)
            )
            models.setdefault(model.name, {})[model.version] = entry
        snapshots.write(occasion, self._configuration.remembered, models)


def _mar_name(model: RegisteredModel) -> str:
    return Path(model.saved).name if model.saved else model.order.url
