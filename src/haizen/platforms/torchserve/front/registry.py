"""The registered models: add one, scale it, choose the default version, take it away."""

import asyncio
import contextlib
import re
import shutil
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any

import msgspec

from haizen.core.errors import SetupError
from haizen.host import child
from haizen.host.log import log
from haizen.platforms.torchserve import store
from haizen.platforms.torchserve.archive import Archive
from haizen.platforms.torchserve.errors import Refusal, workers_failed
from haizen.platforms.torchserve.front.configuration import Configuration, split_list
from haizen.platforms.torchserve.front.lookup import find_deployment
from haizen.platforms.torchserve.front.metrics import Metrics
from haizen.platforms.torchserve.front.model import RegisteredModel, Registration, limits_of, settle
from haizen.platforms.torchserve.front.settings import ModelSettings
from haizen.platforms.torchserve.launch import gpus_for, spec_for
from haizen.platforms.torchserve.messages import HandlerSpec
from haizen.server.scheduler.deployment import Deployment
from haizen.server.scheduler.server import Server

_ARCHIVE_SUFFIX = re.compile(r"\.(mar|model|zip|tar\.gz)$")
_UNUSABLE_IN_A_NAME = re.compile(r"[/\x00-\x1f\x7f\ud800-\udfff]")


def stem_of(url: str) -> str:
    return _ARCHIVE_SUFFIX.sub("", Path(store.shown(url)).name)


class Registry:
    def __init__(self, server: Server, configuration: Configuration, gpus: int, metrics: Metrics) -> None:
        self._server, self._listed, self._settings = server, configuration.models, configuration.settings
        self._gpus, self._metrics = gpus, metrics
        self._models: dict[Deployment, RegisteredModel] = {}
        self._background: set[asyncio.Task[Any]] = set()
        self.on_change: Callable[[], None] = lambda: None

    @property
    def models(self) -> list[RegisteredModel]:
        return list(self._models.values())

    def find(self, name: str, version: str = "") -> RegisteredModel:
        return self._models[find_deployment(self._server, name, version)]

    def versions_of(self, name: str) -> list[RegisteredModel]:
        self.find(name)
        return [self._models[each] for each in self._server.endpoints[name].deployments]

    def defaults(self) -> list[RegisteredModel]:
        return [self.find(name) for name in sorted(self._server.endpoints)]

    async def fetch(self, order: Registration) -> tuple[store.Fetched, str]:
        """The archive, and the folder that holds what was unpacked."""
        settings, scratch = self._settings, str(self._server.scratch.new_path())
        allowed = tuple(split_list(settings.allowed_urls)) or None
        asked = store.Order(
            order.url,
            settings.model_store,
            scratch,
            allowed,
            settings.install_py_dep_per_model,
            order.is_at_startup,
        )
        try:
            return await child.call_async(store.fetch, asked, store.Fetched), scratch
        except SetupError as error:
            return store.Fetched(
                refusal=(500, "InternalServer", f"{store.shown(order.url)}: {error}", "")
            ), scratch

    def add(self, order: Registration, fetched: store.Fetched, scratch: str) -> RegisteredModel:
        """It has no workers until it is scaled."""
        try:
            if fetched.refusal:
                raise Refusal(*fetched.refusal)
            assert fetched.archive
            return self._add(order, fetched.archive, fetched, scratch)
        except Refusal:
            shutil.rmtree(scratch, ignore_errors=True)
            if fetched.saved:
                Path(fetched.saved).unlink(missing_ok=True)
            raise

    def _add(
        self, order: Registration, archive: Archive, fetched: store.Fetched, scratch: str
    ) -> RegisteredModel:
        name, version = order.name or archive.field("modelName") or stem_of(order.url), archive.version
        for text in (name, version):
            if not text.strip(". ") or _UNUSABLE_IN_A_NAME.search(text):
                raise Refusal(
                    400, "InvalidModel", f"{archive.origin}: {text!r} cannot be part of a URL's path"
                )
        if name in self._server.endpoints and self._server.endpoints[name].version(version):
            raise Refusal(
                409, "ConflictStatus", f"Model version {version} is already registered for model {name}"
            )
        config = archive.config_or_defaults
        gpus = gpus_for(config, self._gpus)
        listed = self._listed.get(name, {}).get(version, ModelSettings())
        settings = settle(order, archive, listed, self._settings, len(gpus))
        spec = self._spec(archive, name, settings)

        deployment = self._server.add_version(name, limits_of(settings, config, self._settings))
        deployment.version = version
        model = self._models[deployment] = RegisteredModel(
            deployment, order, archive, settings, gpus, scratch, fetched.saved
        )
        model.has_a_startup_name = any(each.order.is_at_startup for each in self.versions_of(name))
        hidden = self._settings.blacklist_env_vars
        deployment.pool.new_replica = model.replicas(self._server, spec, fetched.packages, hidden)
        for warning in archive.warnings() + self._other_warnings(model):
            log.warning(warning)
        return model

    def _spec(self, archive: Archive, name: str, settings: ModelSettings) -> HandlerSpec:
        server = self._settings
        handler = settings.handler or archive.field("handler") or server.default_service_handler
        try:
            spec = spec_for(archive, name, handler)
        except SetupError as error:
            if not handler:
                raise Refusal(400, "InvalidModel", "Model handler is not defined.", str(error)) from None
            raise workers_failed(name, archive.version, str(error)) from None
        return msgspec.structs.replace(
            spec,
            batch_size=settings.batch_size,
            batch_delay=settings.max_batch_delay / 1000,
            envelope=server.service_envelope,
            decodes_input=server.decode_input_request,
            limits_pixels=server.limit_max_image_pixels,
            max_response_bytes=server.max_response_size,
            metrics=self._metrics.of_handlers,
        )

    def _other_warnings(self, model: RegisteredModel) -> list[str]:
        warnings, origin = [], model.archive.origin
        if model.archive.field("requirementsFile") and not self._settings.install_py_dep_per_model:
            warnings.append(f"{origin} has requirements, which need install_py_dep_per_model=true")
        if (versions := self._listed.get(model.name)) and model.version not in versions:
            warnings.append(f"`models` has no entry for {model.name} at its version, {model.version}")
        if (model.config.device_type or "").lower() == "gpu" and not model.gpus:
            warnings.append(f"{origin} sets deviceType to gpu, and runs on the CPU because there is none")
        return warnings

    def scale(self, model: RegisteredModel, least: int, most: int) -> "asyncio.Task[Refusal | None]":
        """The task ends when the change is complete, with why it failed, if it did."""
        model.settings = msgspec.structs.replace(model.settings, min_workers=least, max_workers=most)
        self.on_change()
        return self.in_the_background(self._report(model, model.deployment.scale(model.workers_wanted)))

    async def _report(self, model: RegisteredModel, scaling: "asyncio.Task[None]") -> Refusal | None:
        try:
            await scaling
        except SetupError as error:
            if model.deployment in self._models:
                log.error(f"{model.name} cannot start: {error}")
            return workers_failed(model.name, model.version, str(error))
        for slot in model.deployment.pool.slots:
            if slot.load_seconds:
                self._metrics.on_worker_loaded(model.worker_name(slot), slot.load_seconds)
        log.info(f"{model.name} {model.version} has {len(model.deployment.pool.ready)} worker(s)")
        return None

    def in_the_background(self, work: Coroutine[Any, Any, Any]) -> "asyncio.Task[Any]":
        task = asyncio.create_task(work)
        self._background.add(task)
        task.add_done_callback(self._background.discard)
        return task

    def set_default(self, model: RegisteredModel) -> None:
        self._server.endpoints[model.name].deployment = model.deployment
        self.on_change()

    async def remove(self, model: RegisteredModel) -> None:
        """Returns once the requests that it had taken are answered."""
        if not self._models.pop(model.deployment, None):
            return
        draining = self._server.remove(model.deployment)
        if model.saved:
            with contextlib.suppress(OSError):
                Path(model.saved).unlink()
        self.on_change()
        await draining
        await asyncio.to_thread(shutil.rmtree, model.scratch, ignore_errors=True)

    def close(self) -> None:
        self.on_change = lambda: None
        self._models.clear()
