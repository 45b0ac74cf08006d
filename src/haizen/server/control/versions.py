"""Keep an endpoint's deployments in step with a folder of numbered versions."""

import asyncio
import dataclasses
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field

from haizen.artifacts.versions import Version, list_versions
from haizen.core.errors import HaizenError, SetupError
from haizen.core.messages import Request
from haizen.core.model_spec import CompileOrder
from haizen.host.log import EndpointLog, log
from haizen.server.scheduler.deployment import Deployment
from haizen.server.scheduler.server import Server

_POLL_SECONDS = 0.5
_REMOTE_POLL_SECONDS = 10.0


@dataclass(frozen=True)
class Policy:
    latest: int | None = 1  # How many of the highest versions are served; None is all.
    only: frozenset[int] | None = None
    labels: Mapping[str, int] = field(default_factory=dict)


class Versions:
    """A version that cannot load is passed over until its files change."""

    def __init__(
        self,
        server: Server,
        order: CompileOrder,
        policy: Policy,
        start: Callable[[CompileOrder, Deployment], Awaitable[None]],
        warm_up_requests: Callable[[str], list[Request]],
    ) -> None:
        self._server, self._order, self._start = server, order, start
        self._warm_up_requests = warm_up_requests
        self._endpoint = server.endpoints[order.name]
        self._policy = policy
        self._found: Mapping[int, Version] = {}
        self._live: dict[int, tuple[Version, Deployment]] = {}
        self._broken: dict[int, Version] = {}

    async def start(self, found: Mapping[int, Version]) -> None:
        """Takes the endpoint over from any deployments that it has, or raises and leaves them."""
        self._found = found
        await self.follow(self._policy)

    async def follow(self, policy: Policy) -> None:
        """Raises, and keeps the policy that it had, if this one leaves no version to serve."""
        before, self._policy = self._policy, policy
        if await self._apply():
            return
        self._policy = before
        if tried := [number for number in self._found if policy.only is None or number in policy.only]:
            raise SetupError(self._endpoint.ended[str(max(tried))])
        raise SetupError(f"{self._order.source} has none of the versions {sorted(policy.only or ())}")

    async def watch(self, compile_lock: asyncio.Lock) -> None:
        """`compile_lock` is held while anything changes."""
        source, before, complaint = self._order.source, self._found, ""
        while True:
            await asyncio.sleep(_REMOTE_POLL_SECONDS if "://" in source else _POLL_SECONDS)
            try:
                now = await asyncio.to_thread(list_versions, source)
            except SetupError as error:
                if complaint != (complaint := str(error)):
                    log.warning(error)
                continue
            # One that is still being copied or deleted counts as it last was.
            moving = {
                number for number in now.keys() | before.keys() if now.get(number) != before.get(number)
            }
            settled = {number: each for number, each in now.items() if number not in moving}
            settled |= {number: each for number, each in self._found.items() if number in moving}
            before, complaint = now, ""
            if settled != self._found:
                self._found = settled
                async with compile_lock:
                    await self._apply()

    async def _apply(self) -> bool:
        """Whether any version is fit to serve. If none is, whatever was serving stays."""
        policy, endpoint, wanted = self._policy, self._endpoint, list[int]()
        for number, version in sorted(self._found.items(), reverse=True):
            # With no policy from models.config, the folder's own config decides.
            latest = version.latest if policy == Policy() else policy.latest
            if len(wanted) == latest or (policy.only is not None and number not in policy.only):
                continue
            is_loaded = number in self._live and self._live[number][0] == version
            if not is_loaded and self._broken.get(number) != version:
                await self._load(number, version)
            if number in self._live:
                wanted.append(number)
        if not wanted:
            return False
        endpoint.ended |= {str(number): "" for number in self._live if number not in wanted}
        self._live = {number: self._live[number] for number in wanted}
        if endpoint.deployment.description and endpoint.deployment is not self._live[wanted[0]][1]:
            EndpointLog(endpoint.name).info(f"version {wanted[0]} now answers")
        self._server.keep_only([deployment for _, deployment in self._live.values()])
        self._move_labels()
        return True

    def _move_labels(self) -> None:
        endpoint = self._endpoint
        labels = {
            label: version for label, version in endpoint.labels.items() if label in self._policy.labels
        }
        for label, number in self._policy.labels.items():
            if number in self._live:
                labels[label] = str(number)
            else:
                EndpointLog(endpoint.name).warning(f"{label!r} needs version {number}, which is not served")
        endpoint.labels = labels

    async def _load(self, number: int, version: Version) -> None:
        server, name = self._server, self._order.name
        deployment = server.add_version(name, server.limits)
        deployment.pin_version(str(number))
        deployment.is_unbatched = version.is_unbatched
        try:
            requests = await asyncio.to_thread(self._warm_up_requests, version.source)
            order = dataclasses.replace(self._order.changed(source=version.source), reshapes=version.reshapes)
            await self._start(order, deployment)
            for request in requests:
                result = await deployment.submit(request, server.limits.timeout).result
                if result.has_failed:
                    raise SetupError(
                        f"one of its warm-up requests failed: {result.body.decode(errors='replace')}"
                    )
        except (HaizenError, OSError) as error:
            self._broken[number], self._endpoint.ended[str(number)] = version, str(error)
            await server.remove(deployment)
            if len(self._found) > 1 or self._live:
                EndpointLog(name).warning(f"version {number} is passed over until its files change: {error}")
        else:
            self._live[number] = version, deployment
            self._endpoint.ended.pop(str(number), None)
