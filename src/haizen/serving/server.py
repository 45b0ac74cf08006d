"""The endpoints of one front, whatever protocols reach them."""

import difflib

from haizen.core.errors import NotFound, SetupError
from haizen.core.predictor import Launch
from haizen.core.settings import CompileOrder, Limits
from haizen.host import child, cpu
from haizen.serving.cores import CoreBudget
from haizen.serving.deployment import Deployment
from haizen.serving.endpoint import Endpoint
from haizen.serving.local_worker import LocalWorker
from haizen.serving.metrics import Metrics


class Server:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.metrics = Metrics()
        self.endpoints: dict[str, Endpoint] = {}
        self._budget = CoreBudget(cpu.cores())

    def add(self, name: str) -> Endpoint:
        """The endpoint answers 503 until it is started."""
        if name in self.endpoints:
            raise SetupError(f"two models are named {name!r}; name them yourself, as in NAME=SOURCE")
        deployment = Deployment(name, self.limits, self._budget, self.metrics)
        self.endpoints[name] = Endpoint(name, deployment, self.metrics)
        return self.endpoints[name]

    async def compile_and_start(self, order: CompileOrder) -> None:
        await self.start(order.name, await child.call_async("haizen.compiler.prepare:prepare", order, Launch))

    async def start(self, name: str, launch: Launch) -> None:
        try:
            await self.endpoints[name].deployment.start(
                lambda: LocalWorker(launch, self.limits.hang_timeout), launch.workers
            )
        except SetupError as error:
            raise SetupError(f"{name} cannot start: {error}") from error

    async def stop(self) -> None:
        for endpoint in self.endpoints.values():
            await endpoint.deployment.stop()

    def endpoint(self, name: str | None) -> Endpoint:
        """No name means the only endpoint."""
        if name is None and len(self.endpoints) == 1:
            return next(iter(self.endpoints.values()))
        if name in self.endpoints:
            return self.endpoints[name]
        listed = ", ".join(self.endpoints)
        if name is None:
            raise NotFound(f"several models are served, so name one, as in /predict/NAME: {listed}")
        close = difflib.get_close_matches(name[:100], self.endpoints, n=1)
        hint = f"did you mean {close[0]!r}?" if close else f"the models are: {listed}"
        raise NotFound(f"there is no model named {name[:100]!r}; {hint}")
