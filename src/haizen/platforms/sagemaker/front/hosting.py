"""Start a SageMaker archive: its handler, and the private model server that a TensorFlow handler calls."""

import asyncio
import contextlib
import importlib.util
import os
import shutil
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import replace

import msgspec

from haizen.artifacts.versions import Version
from haizen.core.errors import MissingExtra
from haizen.core.model_spec import CompileOrder
from haizen.core.predictor import Launch
from haizen.core.settings import MAX_CONCURRENCY, MB, Limits, Scaling
from haizen.host import child
from haizen.host.log import EndpointLog
from haizen.platforms.sagemaker import settings
from haizen.platforms.sagemaker.messages import Archive, ModelServer
from haizen.protocols.tfserving.front.rest import rest_routes
from haizen.server.scheduler.deployment import Deployment
from haizen.server.scheduler.server import Server
from haizen.server.transport.front import Port
from haizen.server.transport.grpc.extra import require_grpc
from haizen.server.transport.host_guard import Access
from haizen.server.transport.listener import Address, Listener

# A handler turns a small request into raw pixels, so the client's limit is no guide.
_PRIVATE_BODY_BYTES = 2000 * MB

StartVersions = Callable[[Server, CompileOrder, Mapping[int, Version]], Awaitable[None]]


class Hosting:
    def __init__(self, server: Server, scaling: Scaling | None, start_versions: StartVersions) -> None:
        self._server, self._scaling, self._start_versions = server, scaling, start_versions
        # For an archive with no handler: the endpoint of each of its models, by the archive's name for it.
        self.models: dict[str, dict[str, str]] = {}

    async def start(self, order: CompileOrder) -> CompileOrder | None:
        """If it turns out to need nothing of SageMaker's, returns the order to serve in its place."""
        server = self._server
        async with contextlib.AsyncExitStack() as owned:
            archive = await self._open(order, owned)
            if archive.kind == "other":
                owned.pop_all()
                return order.changed(source=archive.folder or order.source)
            if archive.kind == "tensorflow" and not archive.script:
                await self._start_without_a_handler(order, archive)
                return None
            deployment = server.add_version(order.name, server.limits)
            await self._start_handler(order, archive, owned, deployment, self._scaling)
            server.keep_only([deployment])
        return None

    async def start_one(
        self, order: CompileOrder, deployment: Deployment, scaling: Scaling | None
    ) -> CompileOrder | None:
        """As `start`, for one deployment. With no handler, that is the default model's highest version."""
        async with contextlib.AsyncExitStack() as owned:
            archive = await self._open(order, owned)
            if archive.script or archive.kind == "toolkit":
                await self._start_handler(order, archive, owned, deployment, scaling)
                return None
            deployment.after_stopping = owned.pop_all().aclose
        if archive.kind == "other":
            return order.changed(source=archive.folder or order.source)
        name, versions = next(iter(archive.models.items()))
        if len(archive.models) > 1 or len(versions) > 1:
            EndpointLog(order.name).warning(
                f"of the archive's models, only {name} version {max(versions)} is run"
            )
        return order.changed(source=versions[max(versions)])

    async def _open(self, order: CompileOrder, owned: contextlib.AsyncExitStack) -> Archive:
        scratch = self._server.scratch.new_path()
        owned.push_async_callback(asyncio.to_thread, shutil.rmtree, scratch, True)
        opening = replace(order, output=str(scratch))
        return await child.call_async("open-sagemaker-archive", opening, Archive, order.spec.env)

    def forget(self, name: str) -> list[str]:
        """Returns the endpoints that came with it."""
        endpoints = list(self.models.pop(name, {}).values())
        self._server.aliases = {
            alias: to for alias, to in self._server.aliases.items() if to not in endpoints
        }
        return [each for each in endpoints if each != name]

    def retire(self, name: str, but: Collection[str] = ()) -> None:
        """The endpoints that came with it drain, since something else has been loaded in its place."""
        server = self._server
        gone = [each for each in self.forget(name) if each in server.endpoints and each not in but]
        for deployment in [each for one in gone for each in server.endpoints[one].deployments]:
            server.in_the_background(server.remove(deployment))

    async def _start_models(
        self, server: Server, order: CompileOrder, archive: Archive, names: Mapping[str, str]
    ) -> None:
        # The default comes last, so that the server is not ready before the others are.
        for own, name in reversed(list(names.items())):
            if name not in server.endpoints:
                server.add(name)
            found = {number: Version(folder) for number, folder in archive.models[own].items()}
            await self._start_versions(
                server, replace(order.changed(source=archive.origin), name=name), found
            )

    async def _start_without_a_handler(self, order: CompileOrder, archive: Archive) -> None:
        server = self._server
        default, *others = archive.models
        names = {default: order.name} | {own: f"{order.name}.{own}" for own in others}
        added = [name for name in names.values() if name not in server.endpoints]
        try:
            await self._start_models(server, order, archive, names)
        except Exception:
            await server.remove_endpoints(added)
            raise
        self.retire(order.name, but=names.values())
        self.models[order.name] = names
        server.aliases = names | server.aliases

    async def _start_handler(
        self,
        order: CompileOrder,
        archive: Archive,
        owned: contextlib.AsyncExitStack,
        deployment: Deployment,
        scaling: Scaling | None,
    ) -> None:
        server, is_toolkit, env = self._server, archive.kind == "toolkit", order.spec.env
        workers = settings.count("MODEL_SERVER_WORKERS" if is_toolkit else "GUNICORN_WORKERS", 1024, env) or 1
        threads = 1 if is_toolkit else settings.count("GUNICORN_THREADS", MAX_CONCURRENCY, env) or 1
        arguments = {"archive": msgspec.to_builtins(archive), "name": order.name}
        if is_toolkit:
            predictor, arguments["workers"] = "sagemaker-toolkit", workers
        else:
            predictor = "sagemaker-tensorflow"
            model_server = await self._model_server(order, archive, owned, deployment.limits)
            arguments["model_server"] = msgspec.to_builtins(model_server)
        launch = Launch(
            predictor,
            arguments,
            threads,
            workers,
            is_user_code=True,
            packages=archive.packages,
            environment={**env, **_environment(archive)},
            learning=order.learning,
        )
        variable = "MODEL_SERVER_TIMEOUT" if is_toolkit else "GUNICORN_TIMEOUT_SECONDS"
        if seconds := settings.count(variable, 1_000_000, env):
            launch = replace(launch, hang_timeout=seconds, hang_setting=f"SAGEMAKER_{variable}")
        deployment.after_stopping = owned.pop_all().aclose
        await server.start_workers(deployment, launch, scaling)

    async def _model_server(
        self, order: CompileOrder, archive: Archive, owned: contextlib.AsyncExitStack, limits: Limits
    ) -> ModelServer:
        if not all(map(importlib.util.find_spec, ("grpc", "requests"))):
            raise MissingExtra(f"{archive.origin}, a TensorFlow archive with a handler,", "sagemaker")
        require_grpc(archive.origin)
        from haizen.protocols.tfserving.front.grpc import Services
        from haizen.server.transport.grpc.port import GrpcPort

        limits = replace(limits, body_bytes=_PRIVATE_BODY_BYTES)
        private, loopback = self._server.private(limits), Address("127.0.0.1", 0)
        owned.push_async_callback(private.stop)
        await self._start_models(private, order, archive, {own: own for own in archive.models})
        default = next(iter(archive.models))
        private.aliases[order.name] = default
        rest = Listener(loopback, rest_routes(private), Access(), is_private=True)
        grpc = GrpcPort(loopback, Services(private).handlers(), limits.body_bytes, is_private=True)
        for port in (rest, grpc):
            owned.push_async_callback(_close, port, asyncio.create_task(port.run()))
        is_multi_model = settings.is_multi_model()
        return ModelServer(rest.port, grpc.port, order.name if is_multi_model else default, is_multi_model)


async def _close(port: Port, running: "asyncio.Task[None]") -> None:
    """Its only clients are gone, so nothing is waited for."""
    port.close()
    port.close()
    await running


def _environment(archive: Archive) -> dict[str, str | None]:
    direct = ",".join(filter(None, (os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), "localhost")))
    return {
        "SM_MODEL_DIR": archive.folder,
        "no_proxy": direct,
        "TF_CPP_MIN_LOG_LEVEL": os.environ.get("TF_CPP_MIN_LOG_LEVEL", "3"),
    }
