"""TorchServe's view of the endpoints. Registering, choosing a default and unregistering edit their records.

What is particular to TorchServe stays here: an archive's settings, and its number of workers.
"""

import asyncio
import contextlib
import re
import secrets
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from haizen.core.errors import SetupError
from haizen.core.model_spec import CompileOrder, ModelSpec
from haizen.host import child
from haizen.host.log import log
from haizen.host.progress import Progress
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
from haizen.server.control import changes
from haizen.server.control.deploys import Deploy
from haizen.server.control.records import Records
from haizen.server.scheduler.deployment import Deployment
from haizen.server.state.records import Snapshot, Traffic

_ARCHIVE_SUFFIX = re.compile(r"\.(mar|model|zip|tar\.gz)$")
_UNUSABLE_IN_A_NAME = re.compile(r"[/\x00-\x1f\x7f\ud800-\udfff]")


def stem_of(url: str) -> str:
    return _ARCHIVE_SUFFIX.sub("", Path(store.shown(url)).name)


def name_of(order: Registration, archive: Archive | None = None) -> str:
    return order.name or (archive and archive.field("modelName")) or stem_of(order.url)


class Files(NamedTuple):
    fetched: store.Fetched
    scratch: str  # The folder that holds the unpacked files.
    # The snapshot that the record names. For an archive that was unpacked, it has no files of its own.
    model: Snapshot


class Registry:
    def __init__(self, records: Records, configuration: Configuration, gpus: int, metrics: Metrics) -> None:
        self._records, self.server = records, records.server
        self._listed, self._settings = configuration.models, configuration.settings
        self._gpus, self._metrics = gpus, metrics
        self._models: dict[Deployment, RegisteredModel] = {}
        self.on_change: Callable[[], None] = lambda: None
        records.listeners.append(self._on_record_change)

    def _on_record_change(self, name: str) -> None:
        """Forgets retired versions. The change may have come through any API."""
        for model in [each for each in self.models if each.deployment.is_retired]:
            del self._models[model.deployment]
            if model.saved:
                with contextlib.suppress(OSError):
                    Path(model.saved).unlink()
        self.on_change()

    @property
    def models(self) -> list[RegisteredModel]:
        return list(self._models.values())

    def find(self, name: str, version: str = "") -> RegisteredModel:
        return self._models[find_deployment(self.server, name, version)]

    def versions_of(self, name: str) -> list[RegisteredModel]:
        self.find(name)
        return [self._models[each] for each in self.server.endpoints[name].deployments]

    def defaults(self) -> list[RegisteredModel]:
        return [self.find(name) for name in sorted(self.server.endpoints)]

    async def fetch(self, order: Registration) -> Files:
        settings, scratch = self._settings, str(self.server.scratch.new_path())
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
            with self._records.reconciler.deploys.tracking(name_of(order), order.url):
                fetched = await child.call_async(store.fetch, asked, store.Fetched)
                if fetched.archive and not Path(fetched.archive.folder).is_relative_to(scratch):
                    return await self._in_a_snapshot(fetched, fetched.archive, scratch)
        except SetupError as error:
            fetched = store.Fetched(refusal=(500, "InternalServer", f"{store.shown(order.url)}: {error}", ""))
        return Files(fetched, scratch, Snapshot(secrets.token_hex(8), ModelSpec(source=order.url), None))

    async def _in_a_snapshot(self, fetched: store.Fetched, archive: Archive, scratch: str) -> Files:
        """Snapshots a model that is a folder, or each new worker would read the user's later edits."""
        snapshots, name = self._records.snapshots, archive.field("modelName")
        order = CompileOrder(name, ModelSpec(source=archive.folder))
        model = await snapshots.take(order, ModelSpec(source=archive.origin), is_code=True)
        archive = replace(archive, folder=(await snapshots.order_of(name, model)).source)
        return Files(replace(fetched, archive=archive), scratch, model)

    def add(self, order: Registration, files: Files) -> RegisteredModel:
        """Registers a model with no workers until it is scaled. A name's first version is its default."""
        fetched = files.fetched
        try:
            if fetched.refusal:
                raise Refusal(*fetched.refusal)
            assert fetched.archive
            return self._add(order, fetched.archive, files)
        except Refusal as error:
            shutil.rmtree(files.scratch, ignore_errors=True)
            if fetched.saved:
                Path(fetched.saved).unlink(missing_ok=True)
            self.note_failure(name_of(order, fetched.archive), order.url, "reading", error)
            raise
        finally:
            self._records.snapshots.release([files.model.id])

    def note_failure(self, name: str, url: str, step: str, error: Refusal) -> None:
        self._records.reconciler.deploys.fail(Deploy(name, url, Progress(step)), error)

    def forget_failure(self, name: str) -> None:
        self._records.reconciler.deploys.failed.pop(name, None)

    def _add(self, order: Registration, archive: Archive, files: Files) -> RegisteredModel:
        name, version = name_of(order, archive), archive.version
        for text in (name, version):
            if not text.strip(". ") or _UNUSABLE_IN_A_NAME.search(text):
                raise Refusal(
                    400, "InvalidModel", f"{archive.origin}: {text!r} cannot be part of a URL's path"
                )
        if name in self.server.endpoints and self.server.endpoints[name].version(version):
            raise Refusal(
                409, "ConflictStatus", f"Model version {version} is already registered for model {name}"
            )
        config = archive.config_or_defaults
        gpus = gpus_for(config, self._gpus)
        listed = self._listed.get(name, {}).get(version, ModelSettings())
        settings = settle(order, archive, listed, self._settings, len(gpus))
        spec = self._spec(archive, name, settings)

        deployment = self.server.detached(name, limits_of(settings, config, self._settings))
        deployment.pin_version(version)
        deployment.folders.append(files.scratch)
        record = changes.with_version(
            self._records.get_or_new(name), files.model, has_its_own_name=True, stays_warm=True
        )
        model = self._models[deployment] = RegisteredModel(
            deployment, record.last_number, order, archive, settings, gpus, files.fetched.saved
        )
        model.has_a_startup_name = any(e.order.is_at_startup for e in self.models if e.name == name)
        hidden = self._settings.blacklist_env_vars
        deployment.pool.new_replica = model.replicas(self.server, spec, files.fetched.packages, hidden)
        traffic = record.traffic if record.traffic.serving else Traffic({model.number: 100})
        self.forget_failure(name)
        self._records.put(changes.with_traffic(record, traffic), {files.model.id: deployment})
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
        return replace(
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
        """Starts scaling. The task ends when that is complete, and returns the failure if there was one."""
        model.settings = replace(model.settings, min_workers=least, max_workers=most)
        self.on_change()
        return self.server.in_the_background(
            self._report(model, model.deployment.scale(model.workers_wanted))
        )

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

    def set_default(self, model: RegisteredModel) -> None:
        self._records.put(changes.rolled_back(self._records.get(model.name), str(model.number)), {})

    async def remove(self, model: RegisteredModel) -> None:
        """Unregisters a version, and returns once the requests that it had accepted are answered."""
        if model.deployment not in self._models:
            return
        record = self._records.get(model.name)
        others = [each.number for each in record.versions if each.number != model.number]
        if others and record.traffic.serving == [model.number]:
            record = changes.rolled_back(record, str(others[0]))
        if others:
            record = changes.removed(changes.withdrawn(record, model.number), str(model.number))
        await asyncio.gather(*(self._records.put(record, {}) if others else self._records.drop(model.name)))

    def close(self) -> None:
        self.on_change = lambda: None
        self._models.clear()
