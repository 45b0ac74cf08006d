"""The models of `haizen serve`: start each by its kind of source, load it again, or unload it."""

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable, Mapping

from haizen.artifacts.changes import Marks, model_marks
from haizen.artifacts.kinds import MODEL, PIPELINE, PROGRAM, ROUTINE, kind_for
from haizen.artifacts.versions import Version, list_versions
from haizen.core.errors import Conflict, SetupError
from haizen.core.model_spec import CompileOrder
from haizen.core.redaction import without_secrets
from haizen.core.settings import Scaling
from haizen.platforms.sagemaker.front.detect import may_be_an_archive
from haizen.platforms.sagemaker.front.hosting import Hosting
from haizen.protocols.tfserving.front.warm_up import warm_up_requests
from haizen.server.control.versions import Policy, Versions
from haizen.server.pipelines.hosting import PipelineStart
from haizen.server.scheduler.deployment import Deployment
from haizen.server.scheduler.server import Server


class Catalog:
    """Changes take turns, since compiling times each build. One that fails changes nothing."""

    copier = "write-private-snapshot"

    def __init__(self, server: Server, scaling: Scaling | None = None) -> None:
        self.server, self.scaling = server, scaling
        self.orders: dict[str, CompileOrder] = {}  # Those that are unloaded too.
        self.archives = Hosting(server, scaling, self._start_all_of)
        self._policies: dict[str, Policy] = {}
        self._watched: dict[str, tuple[Versions, asyncio.Task[None]]] = {}
        self._marks: dict[str, Marks] = {}  # Of each one's files, when it loaded.
        self.compile_lock = asyncio.Lock()

    def declare(self, order: CompileOrder, policy: Policy | None = None) -> None:
        """Its endpoint answers 503 until it is loaded."""
        self.server.add(order.name)
        self.orders[order.name], self._policies[order.name] = order, policy or Policy()

    def load(
        self, order: CompileOrder, policy: Policy | None = None, is_archive: bool = False
    ) -> Awaitable[None]:
        """Whatever answers under that name goes on until this is ready. `is_archive` overrules detection."""
        return self.server.to_its_end(self._load(order, policy, is_archive))

    def unload(self, name: str) -> Awaitable[None]:
        """Its requests are answered first."""
        return self.server.to_its_end(self._unload(name))

    def on(self, server: Server) -> "Catalog":
        return Catalog(server)

    async def start_one(self, order: CompileOrder, deployment: Deployment, scaling: Scaling | None) -> None:
        """Any kind of source, as one deployment that the caller routes."""
        if order.spec.timeout:
            deployment.take_timeout(order.spec.timeout)
        # On a cluster, each node comes back here by itself.
        if not self.server.cluster and await _may_be_an_archive(order):
            if (other := await self.archives.start_one(order, deployment, scaling)) is None:
                return
            order = other
        await self._start_by_kind(order, lambda: deployment, scaling)

    async def _start_by_kind(
        self, order: CompileOrder, make: Callable[[], Deployment], scaling: Scaling | None
    ) -> Deployment:
        """`make` is called as late as it can be, so that clients see no version that is only compiling."""
        server = self.server
        if server.cluster:
            await server.cluster.start(order, deployment := make(), scaling)
        elif kind_for(order) is PIPELINE:
            await PipelineStart(server, self, order, deployment := make()).run(scaling)
        else:
            launch = await server.prepare(order)
            await server.start_workers(deployment := make(), launch, scaling)
        return deployment

    async def is_plain(self, order: CompileOrder) -> bool:
        return kind_for(order) is not PIPELINE and not await _may_be_an_archive(order)

    def source_of(self, name: str) -> str:
        return self.orders[name].source if name in self.orders else ""

    async def running(self, name: str) -> tuple[CompileOrder, bool]:
        async with self.compile_lock:  # It may still be loading.
            if name not in self._marks or name in self._watched or name in self.archives.models:
                raise Conflict(
                    f"{name} follows its source's own versions, so it cannot be changed here; "
                    "deploy under another name"
                )
            order, marks = self.orders[name], self._marks[name]
        return order, marks.items() <= (await asyncio.to_thread(model_marks, order)).items()

    def hand_over(self, name: str) -> None:
        del self.orders[name]

    async def undeploy(self, name: str) -> None:
        await self._unload(name)

    async def _load(self, order: CompileOrder, policy: Policy | None, is_archive: bool) -> None:
        name, server = order.name, self.server
        async with self.compile_lock:
            if name in server.stored:
                raise SetupError(f"{name} is a deployed endpoint, which only `haizen deploy` changes")
            policy = policy or self._policies.get(name, Policy())
            if name in self._watched and order == self.orders[name] and policy != self._policies[name]:
                await self._watched[name][0].follow(policy)
                self._policies[name] = policy
                return
            before = list(server.endpoints[name].deployments) if name in server.endpoints else []
            endpoint = server.endpoints.get(name) or server.add(name)
            if not before:
                endpoint.is_awaited = False  # A server in service stays in service while it loads one more.
            marks, came_with_it = await asyncio.to_thread(model_marks, order), self.archives.models.get(name)
            try:
                versions = await self._start(order, policy, is_archive)
            except (SetupError, OSError) as error:
                await asyncio.gather(
                    *[server.remove(each) for each in endpoint.deployments[:] if each not in before]
                )
                shown = without_secrets(order.source) if "://" in order.source else order.source
                raise SetupError(server.scratch.renamed(str(error), shown)) from None
            self._stop_watching(name)
            if self.archives.models.get(name) is came_with_it:  # No new archive has taken them over.
                self.archives.retire(name)
            self.orders[name], self._policies[name], self._marks[name] = order, policy, marks
            if versions:
                self._watched[name] = versions, server.in_the_background(versions.watch(self.compile_lock))

    async def _start(self, order: CompileOrder, policy: Policy, is_archive: bool) -> Versions | None:
        server = self.server
        if server.cluster:  # A node tells an archive only by its files.
            is_archive = await _may_be_an_archive(order)
        elif is_archive or await _may_be_an_archive(order):
            _check_it_needs_no_versions(order, policy)
            if (other := await self.archives.start(order)) is None:
                return None
            order, is_archive = other, False
        may_have_versions = kind_for(order) is MODEL and not is_archive
        if may_have_versions and (found := await asyncio.to_thread(list_versions, order.source)):
            versions = self._versions(order, policy)
            await versions.start(found)
            return versions
        _check_it_needs_no_versions(order, policy)
        make = functools.partial(server.add_version, order.name, server.limits)
        server.keep_only([await self._start_by_kind(order, make, self.scaling)])
        return None

    def _versions(self, order: CompileOrder, policy: Policy) -> Versions:
        async def start(version: CompileOrder, deployment: Deployment) -> None:
            await self._start_by_kind(version, lambda: deployment, self.scaling)

        return Versions(self.server, order, policy, start, warm_up_requests)

    async def _start_all_of(self, server: Server, order: CompileOrder, found: Mapping[int, Version]) -> None:
        await Catalog(server, self.scaling)._versions(order, Policy(latest=None)).start(found)

    async def _unload(self, name: str) -> None:
        async with self.compile_lock:
            self._stop_watching(name)
            ending = self.server.remove_endpoints([name, *self.archives.forget(name)])
        await ending

    def _stop_watching(self, name: str) -> None:
        with contextlib.suppress(KeyError):
            self._watched.pop(name)[1].cancel()


async def _may_be_an_archive(order: CompileOrder) -> bool:
    return kind_for(order) not in (PROGRAM, ROUTINE, PIPELINE) and await asyncio.to_thread(
        may_be_an_archive, order.source, order.spec.env
    )


def _check_it_needs_no_versions(order: CompileOrder, policy: Policy) -> None:
    if policy.only or policy.labels:
        raise SetupError(
            f"{order.name}: labels and specific versions need a folder of numbered versions, "
            f"and {order.source} is not one"
        )
