"""TorchServe's metrics: the server's, the host's and the handlers' own."""

import asyncio
import shutil
import socket
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import msgspec
import psutil

from haizen.core import strict
from haizen.core.errors import BadInput, SetupError
from haizen.host.log import EndpointLog
from haizen.platforms.torchserve.archive import read_yaml
from haizen.platforms.torchserve.front.logs import Logs
from haizen.platforms.torchserve.front.prometheus import Family, render
from haizen.platforms.torchserve.front.settings import Settings
from haizen.platforms.torchserve.messages import MetricSpec, MetricType, Reading
from haizen.serialization.bounds import read_settings
from haizen.serialization.yaml_text import naming_lines

_HOST, _MODEL = ("Level", "Hostname"), ("ModelName", "Level")
_INFERENCE = ("model_name", "model_version", "hostname")
_HOST_GAUGES = {
    "QueueTime": "Milliseconds", "WorkerThreadTime": "Milliseconds", "CPUUtilization": "Percent",
    "MemoryUsed": "Megabytes", "MemoryAvailable": "Megabytes", "MemoryUtilization": "Percent",
    "DiskUsage": "Gigabytes", "DiskAvailable": "Gigabytes", "DiskUtilization": "Percent",
}  # fmt: skip
_THE_SERVERS = (
    MetricSpec("ts_inference_requests_total", "counter", "Count", _INFERENCE),
    MetricSpec("ts_inference_latency_microseconds", "counter", "Microseconds", _INFERENCE),
    MetricSpec("ts_queue_latency_microseconds", "counter", "Microseconds", _INFERENCE),
    *(MetricSpec(f"Requests{digit}XX", "counter", "Count", _HOST) for digit in "245"),
    *(MetricSpec(name, "gauge", unit, _HOST) for name, unit in _HOST_GAUGES.items()),
    MetricSpec("WorkerLoadTime", "gauge", "Milliseconds", ("WorkerName", *_HOST)),
)
_EVERY_HANDLERS = tuple(MetricSpec(name, "gauge", "ms", _MODEL) for name in ("HandlerTime", "PredictionTime"))
_HOST_LOG_SECONDS = 60
_MAX_FAMILIES = 10_000


class _Entry(msgspec.Struct):
    name: str
    unit: str = ""
    dimensions: tuple[str, ...] = ()


class _MetricsConfig(msgspec.Struct):
    model_metrics: dict[MetricType, list[_Entry] | None] | None = None


def _handlers_metrics(path: str) -> tuple[MetricSpec, ...]:
    given = read_yaml(Path(path), path) if path else {}
    try:
        with naming_lines(read_settings(Path(path)) if path else b""):
            config = strict.convert(given, _MetricsConfig, ignores_others=True)
    except BadInput as error:
        raise SetupError(f"{path}: {error}") from None
    listed = [
        MetricSpec(entry.name, kind, entry.unit, entry.dimensions)
        for kind, entries in (config.model_metrics or {}).items()
        for entry in entries or ()
    ]
    return (*_EVERY_HANDLERS, *listed)


class Metrics:
    """Records metrics: to the metrics logs in log mode, and for /metrics in prometheus mode."""

    def __init__(self, settings: Settings, logs: Logs) -> None:
        self._settings, self._logs = settings, logs
        self._are_scraped = settings.metrics_mode == "prometheus"
        self._hostname = socket.gethostname()
        self._on_the_host = ("Host", self._hostname)
        self._complained_of: set[str] = set()
        self.of_handlers = _handlers_metrics(settings.metrics_config)
        self._own = {spec.name: Family(spec) for spec in _THE_SERVERS}
        self._handlers: dict[str, Family] = {}
        for spec in self.of_handlers:
            try:
                self._add_family(spec)
            except ValueError as error:
                raise SetupError(f"{settings.metrics_config}: {spec.name}: {error}") from None
        psutil.cpu_percent()  # psutil's first reading only sets its baseline.

    def _add_family(self, spec: MetricSpec) -> None:
        if spec.name in self._own or len(self._handlers) == _MAX_FAMILIES:
            raise ValueError("the name is one of the server's own, or there are too many")
        self._handlers[spec.name] = Family(
            msgspec.structs.replace(spec, dimensions=(*spec.dimensions, "Hostname"))
        )

    def _record(self, name: str, labels: tuple[str, ...], value: float) -> None:
        family = self._own[name]
        if self._are_scraped:
            if labels in family.series or len(family.series) < _MAX_FAMILIES:
                family.update(labels, value)
        else:
            dimensions = zip(family.spec.dimensions[:-1], labels, strict=False)
            self._logs.host_metrics.write(self._line(name, family.spec.unit, value, dimensions))

    def _line(
        self, name: str, unit: str, value: float, dimensions: Iterator[tuple[str, str]], request: str = ""
    ) -> str:
        labels = ",".join([f"{key}:{label}" for key, label in dimensions])
        tail = f"hostname:{self._hostname},{request and f'requestID:{request},'}timestamp:{time.time():.0f}"
        return f"{self._logs.now()} - {name}.{unit}:{float(value)}|#{labels}|#{tail}".replace("\n", " ")

    def on_reply(self, status: int) -> None:
        self._record(
            "Requests2XX" if status < 300 else f"Requests{4 if status < 500 else 5}XX", self._on_the_host, 1
        )

    def on_request(self, name: str, version: str) -> None:
        self._record("ts_inference_requests_total", (name, version or "default", self._hostname), 1)

    def on_answer(self, name: str, version: str, waited: float, seconds: float) -> None:
        labels = (name, version or "default", self._hostname)
        self._record("ts_inference_latency_microseconds", labels, round(seconds * 1e6, 3))
        self._record("ts_queue_latency_microseconds", labels, round(waited * 1e6, 3))
        self._record("QueueTime", self._on_the_host, round(waited * 1000))
        self._record("WorkerThreadTime", self._on_the_host, round((seconds - waited) * 1000))

    def on_worker_loaded(self, worker: str, seconds: float) -> None:
        self._record("WorkerLoadTime", (worker, *self._on_the_host), round(seconds * 1000))

    def on_readings(self, model: str, readings: list[tuple[Any, ...]]) -> None:
        for each in map(Reading._make, readings):
            if not self._are_scraped:
                dimensions = zip(each.dimensions, each.labels, strict=True)
                self._logs.model_metrics.write(
                    self._line(each.name, each.unit, each.value, dimensions, each.request_id)
                )
                continue
            try:
                self._update(each)
            except ValueError as error:
                if each.name not in self._complained_of and len(self._complained_of) < _MAX_FAMILIES:
                    self._complained_of.add(each.name)
                    EndpointLog(model).warning(f"the metric {each.name!r} is left out: {error}")

    def _update(self, reading: Reading) -> None:
        if reading.name not in self._handlers:
            if not self._settings.model_metrics_auto_detect:
                raise ValueError("list it in metrics_config, or set model_metrics_auto_detect=true")
            self._add_family(MetricSpec(reading.name, reading.type, reading.unit, reading.dimensions))
        family = self._handlers[reading.name]
        names, by_name = (
            family.spec.dimensions[:-1],
            dict(zip(reading.dimensions, reading.labels, strict=True)),
        )
        labels = tuple(by_name[name] for name in names) if by_name.keys() == set(names) else reading.labels
        family.update((*labels, self._hostname), reading.value)

    def _read_the_host(self) -> None:
        if self._settings.disable_system_metrics:
            return
        memory, disk = psutil.virtual_memory(), shutil.disk_usage("/")
        for name, value in (
            ("CPUUtilization", psutil.cpu_percent()),
            ("MemoryUsed", memory.used / 2**20),
            ("MemoryAvailable", memory.available / 2**20),
            ("MemoryUtilization", memory.percent),
            ("DiskUsage", disk.used / 2**30),
            ("DiskAvailable", disk.free / 2**30),
            ("DiskUtilization", round(100 * disk.used / max(disk.used + disk.free, 1), 1)),
        ):
            self._record(name, self._on_the_host, value)

    async def log_the_host(self) -> None:
        while not self._are_scraped:
            self._read_the_host()
            await asyncio.sleep(_HOST_LOG_SECONDS)

    def scrape(self, names: Collection[str]) -> bytes:
        if not self._are_scraped:
            return b""
        self._read_the_host()
        return render([*self._own.values(), *self._handlers.values()], names)
