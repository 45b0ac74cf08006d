"""From an archive to the launch of its workers."""

import dataclasses
from pathlib import Path

import msgspec

from haizen.core.errors import SetupError
from haizen.core.model_spec import CompileOrder
from haizen.core.predictor import Launch
from haizen.core.settings import MAX_CONCURRENCY
from haizen.host import cpu
from haizen.host.gpus import gpu_count
from haizen.host.log import log
from haizen.platforms.torchserve.archive import MANIFEST, Archive, ModelConfig, open_archive
from haizen.platforms.torchserve.messages import HandlerSpec

# Under `haizen serve`, flags set these.
_SET_BY_FLAGS = (
    "startupTimeout",
    "jobQueueSize",
    "maxRetryTimeoutInSec",
    "clientTimeoutInMills",
    "useJobTicket",
)


def prepare(order: CompileOrder) -> Launch:
    """Prepares an archive's launch for `haizen serve x.mar`."""
    from haizen.artifacts.locate import locate
    from haizen.runtime.python.prepare import note_unused_flags

    files = locate(order.source, order.spec.refresh)
    path = files.root if files.is_folder else files.path(files.names[0])
    archive = open_archive(path, Path(order.output), files.source)
    note_unused_flags(order)
    for warning in archive.warnings(_SET_BY_FLAGS):
        log.warning(warning)
    config = archive.config_or_defaults
    workers = 1 if config.sequence_batching or not config.workers else config.workers[0]
    spec = spec_for(archive, order.name, archive.field("handler"))
    spec = msgspec.structs.replace(
        spec,
        workers=order.spec.min_workers or workers,
        lanes=1 if config.sequence_batching else min(cpu.cores(), MAX_CONCURRENCY),
        gpu=next(iter(gpus_for(config, gpu_count())), None),
    )
    launch = dataclasses.replace(launch_of(spec, archive.version, packages_of(archive)), workers=workers)
    if "responseTimeout" in archive.config_keys:
        return dataclasses.replace(
            launch, hang_timeout=config.response_timeout, hang_setting="responseTimeout"
        )
    return launch


def spec_for(archive: Archive, name: str, handler: str) -> HandlerSpec:
    """Returns a handler's spec with the archive's own settings."""
    if not handler:
        raise SetupError(f"{archive.origin} names no handler in {MANIFEST}")
    file = handler.partition(":")[0]
    if file.endswith(".py") and not any(
        Path(archive.folder, each).is_file() for each in (file, Path(file).name)
    ):
        raise SetupError(f"{archive.origin}: its handler, {file}, is not in the archive")
    config = archive.config_or_defaults
    return HandlerSpec(
        name,
        archive.origin,
        archive.folder,
        archive.manifest,
        handler,
        batch_size=max(config.batch_size, 1),
        batch_delay=config.max_batch_delay / 1000 if config.max_batch_delay > 0 else 0.1,
        # A sequence cannot be retried, since its state has already advanced.
        may_retry=config.haizen.retry and not config.sequence_batching,
        is_continuous=config.continuous_batching,
    )


def packages_of(archive: Archive) -> str | None:
    from haizen.runtime.python.environment import packages_for

    name = archive.field("requirementsFile")
    return packages_for(Path(archive.folder, name), f"{archive.origin}: {name}") if name else None


def gpus_for(config: ModelConfig, count: int) -> list[int]:
    if (config.device_type or "").lower() == "cpu":
        return []
    return [number for number in config.device_ids if 0 <= number < count] or list(range(count))


def launch_of(spec: HandlerSpec, version: str, packages: str | None) -> Launch:
    return Launch(
        "torchserve-handler",
        {"settings": msgspec.to_builtins(spec)},
        lanes=spec.lanes,
        version=version,
        is_user_code=True,
        packages=packages,
    )
