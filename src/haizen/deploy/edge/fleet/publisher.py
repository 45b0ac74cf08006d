"""The operator's part in a fleet: sign and publish a release, and follow the devices."""

import asyncio
import contextlib
import json
import os
import secrets
import time
from collections.abc import AsyncIterator, Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from haizen.core import strict
from haizen.core.errors import SetupError
from haizen.deploy.edge.broker import Broker
from haizen.deploy.edge.connection import Connection
from haizen.deploy.edge.fleet import release as releases
from haizen.deploy.edge.fleet.artifacts import Artifacts
from haizen.deploy.edge.fleet.release import Release, Report, Topics, Unverified
from haizen.deploy.edge.group import Fleet, Workload

_ROLL_CALL_SECONDS = 1.5


def signing_key(path: Path, may_create: bool = False) -> Any:
    if may_create and not path.exists():
        pem = Ed25519PrivateKey.generate().private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(pem)
    with contextlib.suppress(ValueError, TypeError):
        if isinstance(key := serialization.load_pem_private_key(path.read_bytes(), None), Ed25519PrivateKey):
            return key
    raise SetupError(f"{path} is not an Ed25519 private key in PEM; `haizen fleet key` makes one")


class Publisher:
    def __init__(self, broker: Broker, fleet: Fleet, client_id: str | None) -> None:
        self._broker, self._topics, self._keys = broker, Topics(fleet.name), releases.public_keys(fleet.keys)
        self._connection = Connection(broker, client_id or f"haizen-fleet-{secrets.token_hex(4)}", self._hear)
        self._published: list[Release] = []
        self.reports: dict[str, Report] = {}
        self.online: set[str] = set()

    @contextlib.asynccontextmanager
    async def connected(self, devices: Sequence[str] = ()) -> AsyncIterator[None]:
        topics = self._topics
        await self._connection.open()
        try:
            own = map(topics.release, devices)
            await self._connection.subscribe(
                [topics.report("+"), topics.online("+"), topics.release(), topics.release("+"), *own]
            )
            await self.call_the_roll()
            await asyncio.sleep(_ROLL_CALL_SECONDS)
            yield
        finally:
            self._connection.close()

    async def call_the_roll(self) -> None:
        await self._connection.deliver(self._topics.roll_call, b"?")

    async def stays_connected(self, seconds: float) -> bool:
        await asyncio.wait([self._connection.closed], timeout=seconds)
        return not self._connection.closed.done()

    def devices(self) -> list[dict[str, Any]]:
        return [
            {"device": name, "online": name in self.online} | strict.plain(report)
            for name, report in sorted(self.reports.items())
        ]

    def _hear(self, topic: str, payload: bytes, is_retained: bool) -> None:
        _, _, kind, device = [*topic.split("/"), ""][:4]
        with contextlib.suppress(Unverified, ValueError, msgspec.DecodeError):
            if kind == "online":
                (self.online.add if payload == b"1" else self.online.discard)(device)
            elif kind == "report" and not payload:  # Its retained report was cleared.
                self.reports.pop(device, None)
            elif kind == "report":
                self.reports[device] = msgspec.json.decode(payload, type=Report)
            else:
                self._published.append(releases.unsealed(payload, self._keys))

    def draft(
        self, workload: Workload, only: Sequence[str], devices: Sequence[str], artifacts: Artifacts
    ) -> Release:
        """Builds the next release. With `only`, just those models replace theirs in the last release."""
        bases = [self._last_for(device) for device in devices or [""]]
        if only and any(base != bases[0] for base in bases):
            raise SetupError("these devices have had different releases; publish a model to each by itself")
        base, models, whole = bases[0], {}, None
        artifacts.note_the_samples(workload)
        if only:
            chosen = artifacts.carry(Workload(models={name: workload.models[name] for name in only}))
            models = (base.models if base else {}) | strict.plain(chosen)["models"]
            if whole := base.workload if base else None:
                whole = whole | {
                    "models": {k: v for k, v in whole.get("models", {}).items() if k not in models}
                }
            for file in base.files if base else ():
                if file.sha256 in json.dumps([whole, models]):
                    artifacts.keep(file)
        else:
            whole = strict.plain(artifacts.carry(workload))
        # The version is the time, so that it increases even if the broker has lost the last release.
        version = max(
            [int(time.strftime("%Y%m%d%H%M%S", time.gmtime()))] + [e.version + 1 for e in self._published]
        )
        files = tuple(artifacts.files.values())
        return Release(releases.FORMAT, self._topics.fleet, version, whole, models, files, tuple(devices))

    def _last_for(self, device: str) -> Release | None:
        ours = [each for each in self._published if not each.devices or device in each.devices]
        return max(ours, key=lambda each: each.version, default=None)

    async def publish(self, release: Release, key: Any) -> None:
        message = releases.sealed(release, key)
        for topic in map(self._topics.release, release.devices or [""]):
            self._broker.limits.check_message(topic, len(message))
            await self._connection.deliver(topic, message, retain=True)

    def is_done_with(self, release: Release, device: str) -> bool:
        report = self.reports.get(device, Report())
        has_decided = report.update >= release.version and report.state in ("running", "failed")
        return has_decided or report.refused == release.version

    async def follow(
        self, release: Release, seconds: float, on_change: Callable[[str, Report], None]
    ) -> None:
        """Waits until the release's devices, or else all that were seen online, have run or rejected it."""
        deadline, shown, awaited = time.monotonic() + seconds, dict[str, object](), set(release.devices)
        while time.monotonic() < deadline:
            if self._connection.closed.done():
                raise SetupError(f"the release is published, but the broker was then lost: {self._broker}")
            awaited |= set() if release.devices else self.online
            for device, report in self.reports.items():
                if report.update == release.version and shown.get(device) != (report.state, report.reason):
                    shown[device] = report.state, report.reason
                    on_change(device, report)
            if all(self.is_done_with(release, device) for device in awaited):
                return
            await asyncio.sleep(0.1)
