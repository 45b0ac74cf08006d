"""One registered version of a model: its settings, in TorchServe's order of precedence, and its workers."""

import dataclasses
import itertools
import math
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import msgspec
import psutil

from haizen.core.settings import Limits
from haizen.host import cpu
from haizen.platforms.torchserve.archive import Archive, ModelConfig
from haizen.platforms.torchserve.front.settings import MAX_WORKERS, ModelSettings, Settings
from haizen.platforms.torchserve.launch import launch_of
from haizen.platforms.torchserve.messages import HandlerSpec
from haizen.server.scheduler.deployment import Deployment
from haizen.server.scheduler.pool import Slot
from haizen.server.scheduler.replica import Replica
from haizen.server.scheduler.server import Server

_FIRST_WORKER_ID = 9000


@dataclass(frozen=True)
class Registration:
    url: str
    name: str = ""
    # What the API's caller asked for, or else what a snapshot recorded.
    asked: ModelSettings = ModelSettings()  # noqa: RUF009 (frozen)
    is_at_startup: bool = False
    is_restored: bool = False


def _first(*counts: int | None) -> int:
    return next((count for count in counts if count and count > 0), 0)


def settle(
    order: Registration, archive: Archive, listed: ModelSettings, server: Settings, gpus: int
) -> ModelSettings:
    """Resolves a model's settings in TorchServe's order. `listed` is its entry in the `models` property."""
    asked, config = order.asked, archive.config_or_defaults
    recorded = asked if order.is_restored else ModelSettings()
    in_yaml = (config.response_timeout, config.startup_timeout) if archive.config else (0, 0)
    if recorded.min_workers is not None and recorded.min_workers >= 0:
        least, most = recorded.min_workers, recorded.max_workers or 0
    elif config.workers:
        least, most = config.workers
    elif order.is_at_startup:
        least = _first(listed.min_workers, server.default_workers_per_model, gpus, cpu.cores())
        most = listed.max_workers or 0
    else:
        least = max(0, server.default_workers_per_model if asked.min_workers is None else asked.min_workers)
        most = 0
    return ModelSettings(
        min_workers=min(least, MAX_WORKERS),
        max_workers=max(least, most),
        batch_size=_first(asked.batch_size, config.batch_size, listed.batch_size, 1),
        max_batch_delay=_first(asked.max_batch_delay, config.max_batch_delay, listed.max_batch_delay, 100),
        response_timeout=_first(
            recorded.response_timeout, in_yaml[0], listed.response_timeout, asked.response_timeout,
            server.default_response_timeout,
        ),
        startup_timeout=_first(
            recorded.startup_timeout, in_yaml[1], listed.startup_timeout, asked.startup_timeout,
            server.default_startup_timeout,
        ),
        handler=asked.handler,
    )  # fmt: skip


def limits_of(settings: ModelSettings, config: ModelConfig, server: Settings) -> Limits:
    waiting = _first(config.job_queue_size, server.job_queue_size)
    return Limits(
        queue_requests=0 if config.use_job_ticket else waiting,
        queue_bytes=waiting * server.max_request_size,
        timeout=config.client_timeout_in_mills / 1000 if config.client_timeout_in_mills > 0 else math.inf,
        hang_timeout=settings.response_timeout,
        hang_setting="responseTimeout",
        load_timeout=settings.startup_timeout,
    )


@dataclass(eq=False)
class RegisteredModel:
    deployment: Deployment
    number: int  # The version's number in the endpoint's record.
    order: Registration
    archive: Archive
    settings: ModelSettings
    gpus: list[int]
    saved: str | None  # The archive's path in the model store, if it came from a URL.
    has_a_startup_name: bool = False  # Whether any version of this model was loaded at startup.

    @property
    def name(self) -> str:
        return self.deployment.name

    @property
    def version(self) -> str:
        return self.archive.version

    @property
    def config(self) -> ModelConfig:
        return self.archive.config_or_defaults

    @property
    def workers_wanted(self) -> int:
        """The number of workers to run. A stateful model gets one, so every step of a sequence reaches it."""
        wanted = self.settings.min_workers or 0
        return min(wanted, 1) if self.config.sequence_batching else wanted

    def replicas(
        self, server: Server, spec: HandlerSpec, packages: str | None, hidden: str
    ) -> Callable[[], Replica]:
        """Returns a factory of workers. `hidden` matches the variables that a handler must not see."""
        removed: dict[str, str | None] = dict.fromkeys(hidden_variables(hidden))
        turns = itertools.count()

        def new_replica() -> Replica:
            gpu = self.gpus[next(turns) % len(self.gpus)] if self.gpus else None
            own = msgspec.structs.replace(spec, gpu=gpu, workers=max(self.workers_wanted, 1))
            launch = dataclasses.replace(launch_of(own, self.version, packages), environment=removed)
            return server.workers_for(self.deployment, launch)()

        return new_replica

    def worker_name(self, slot: Slot) -> str:
        return f"W-{_FIRST_WORKER_ID + slot.number}-{self.name}_{self.version}"

    def describe(self) -> dict[str, Any]:
        config, settings, queue = self.config, self.settings, self.deployment.queue
        return {
            "modelName": self.name,
            "modelVersion": self.version,
            "modelUrl": self.order.url,
            "runtime": "python",
            "minWorkers": settings.min_workers,
            "maxWorkers": settings.max_workers,
            "batchSize": settings.batch_size,
            "maxBatchDelay": settings.max_batch_delay,
            "responseTimeout": settings.response_timeout,
            "startupTimeout": settings.startup_timeout,
            "maxRetryTimeoutInSec": config.max_retry_timeout_in_sec,
            "clientTimeoutInMills": config.client_timeout_in_mills,
            "parallelType": "",
            "parallelLevel": 0,
            "deviceType": "gpu" if self.gpus else "cpu",
            **({"deviceIds": self.gpus} if self.gpus and config.device_ids else {}),
            "continuousBatching": config.continuous_batching,
            "useJobTicket": config.use_job_ticket,
            "useVenv": config.use_venv,
            "stateful": config.sequence_batching,
            "sequenceMaxIdleMSec": config.sequence_max_idle_m_sec,
            "sequenceTimeoutMSec": config.sequence_timeout_m_sec,
            "maxNumSequence": config.max_num_sequence if config.sequence_batching else 0,
            "maxSequenceJobQueueSize": config.max_sequence_job_queue_size if config.sequence_batching else 0,
            "loadedAtStartup": self.has_a_startup_name,
            "workers": [self._describe_worker(slot) for slot in self.deployment.pool.slots],
            "jobQueueStatus": {
                "remainingCapacity": max(0, self.deployment.limits.queue_requests - len(queue)),
                "pendingRequests": len(queue),
            },
        }

    def _describe_worker(self, slot: Slot) -> dict[str, Any]:
        pid = slot.replica.pid if slot.replica else None
        try:
            memory = psutil.Process(pid).memory_info().rss if pid else 0
        except psutil.Error:
            pid, memory = None, 0
        started = datetime.fromtimestamp(slot.started_at, UTC).isoformat(timespec="milliseconds")
        return {
            "id": str(_FIRST_WORKER_ID + slot.number),
            "startTime": started.replace("+00:00", "Z"),
            "status": "READY" if slot.replica in self.deployment.pool.ready else "UNLOADING",
            "memoryUsage": memory,
            "pid": pid or -1,
            "gpu": bool(self.gpus),
            "gpuUsage": "N/A",
        }


def hidden_variables(pattern: str) -> list[str]:
    return [name for name in os.environ if pattern and re.fullmatch(pattern, name)]
