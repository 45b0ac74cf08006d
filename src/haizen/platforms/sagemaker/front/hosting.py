"""Start a SageMaker archive: its handler, and the private model server that a TensorFlow handler calls."""

import asyncio
import contextlib
import importlib.util
import os
import shutil
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import msgspec

from haizen.core.errors import HaizenError, MissingExtra, SetupError
from haizen.core.model_spec import CompileOrder
from haizen.core.predictor import Launch
from haizen.core.settings import MAX_CONCURRENCY, MB, Limits, Scaling
from haizen.host import child
from haizen.host.log import EndpointLog
from haizen.platforms.sagemaker import settings
from haizen.platforms.sagemaker.messages import Archive, ModelServer
from haizen.protocols.tfserving.front.rest import rest_routes
from haizen.protocols.tfserving.front.warm_up import warm_up_requests
from haizen.server.control.sources.folder import warm_up
from haizen.server.scheduler.deployment import Deployment
from haizen.server.scheduler.server import Server
from haizen.server.transport.front import Port
from haizen.server.transport.grpc.extra import require_grpc
from haizen.server.transport.host_guard import Access
from haizen.server.transport.listener import Address, Listener

# A handler may turn a small request into raw pixels, so the limit for clients would be too low.
_PRIVATE_BODY_BYTES = 2000 * MB


class OpenArchive(NamedTuple):
    archive: Archive
    scratch: Path  # The unpacked files, which the caller of `of` must delete.

    @classmethod
    async def of(cls, server: Server, order: CompileOrder) -> "OpenArchive":
        scratch = server.scratch.new_path()
        opening = replace(order, output=str(scratch))
        try:
            return cls(
                await child.call_async("open-sagemaker-archive", opening, Archive, order.spec.env), scratch
            )
        except BaseException:
            await asyncio.to_thread(shutil.rmtree, scratch, True)
            raise


def _owned_by(deployment: Deployment, scratch: Path) -> contextlib.AsyncExitStack:
    owned = contextlib.AsyncExitStack()
    owned.push_async_callback(asyncio.to_thread, shutil.rmtree, scratch, True)
    deployment.after_stopping = owned.aclose
    return owned


async def start_archive(
    server: Server, order: CompileOrder, deployment: Deployment, scaling: Scaling | None
) -> CompileOrder | None:
    """Starts the archive's handler. If it has none, returns the order that the caller must start instead."""
    archive, scratch = opened = await OpenArchive.of(server, order)
    if archive.script or archive.kind == "toolkit":
        await start_handler(server, order, opened, deployment, scaling)
        return None
    _owned_by(deployment, scratch)
    if archive.kind == "other":
        return order.changed(source=archive.folder or order.source)
    name, versions = next(iter(archive.models.items()))
    if len(archive.models) > 1 or len(versions) > 1:
        EndpointLog(order.name).warning(
            f"of the archive's models, only {name} version {max(versions)} is run"
        )
    return order.changed(source=versions[max(versions)])


async def _start_models(private: Server, order: CompileOrder, archive: Archive) -> None:
    """Starts the SavedModels that a handler calls, and skips a broken version if another loads.

    They belong to the handler's version, so they have no records of their own.
    """
    for name, versions in archive.models.items():
        failures = []
        for number, folder in sorted(versions.items(), reverse=True):
            deployment = private.detached(name)
            deployment.pin_version(str(number))
            try:
                launch = await private.prepare(replace(order.changed(source=folder), name=name))
                await private.start_workers(deployment, launch, None)
                await warm_up(deployment, await asyncio.to_thread(warm_up_requests, folder))
            except HaizenError as error:
                await private.discard(deployment)
                failures.append(error)
                if len(failures) == len(versions):
                    raise SetupError(str(failures[0])) from None
                EndpointLog(order.name).warning(f"version {number} of {name} is passed over: {error}")
            else:
                private.attach(deployment)


async def start_handler(
    server: Server, order: CompileOrder, opened: OpenArchive, deployment: Deployment, scaling: Scaling | None
) -> None:
    archive, owned = opened.archive, _owned_by(deployment, opened.scratch)
    is_toolkit, env = archive.kind == "toolkit", order.spec.env
    workers = settings.count("MODEL_SERVER_WORKERS" if is_toolkit else "GUNICORN_WORKERS", 1024, env) or 1
    threads = 1 if is_toolkit else settings.count("GUNICORN_THREADS", MAX_CONCURRENCY, env) or 1
    arguments = {"archive": msgspec.to_builtins(archive), "name": order.name}
    if is_toolkit:
        predictor, arguments["workers"] = "sagemaker-toolkit", workers
    else:
        predictor = "sagemaker-tensorflow"
        model_server = await _model_server(server, order, archive, owned, deployment.limits)
        arguments["model_server"] = msgspec.to_builtins(model_server)
    launch = Launch(
        predictor,
        arguments,
        threads,
        workers,
        is_user_code=True,
        packages=archive.packages,
        environment={**env, **_environment(archive)},
        autotune=order.autotune,
    )
    variable = "MODEL_SERVER_TIMEOUT" if is_toolkit else "GUNICORN_TIMEOUT_SECONDS"
    if seconds := settings.count(variable, 1_000_000, env):
        launch = replace(launch, hang_timeout=seconds, hang_setting=f"SAGEMAKER_{variable}")
    await server.start_workers(deployment, launch, scaling)


async def _model_server(
    server: Server, order: CompileOrder, archive: Archive, owned: contextlib.AsyncExitStack, limits: Limits
) -> ModelServer:
    if not all(map(importlib.util.find_spec, ("grpc", "requests"))):
        raise MissingExtra(f"{archive.origin}, a TensorFlow archive with a handler,", "sagemaker")
    require_grpc(archive.origin)
    from haizen.protocols.tfserving.front.grpc import Services
    from haizen.server.transport.grpc.port import GrpcPort

    limits = replace(limits, body_bytes=_PRIVATE_BODY_BYTES)
    private, loopback = server.private(limits), Address("127.0.0.1", 0)
    owned.push_async_callback(private.stop)
    await _start_models(private, order, archive)
    default = next(iter(archive.models))
    private.aliases[order.name] = default
    rest = Listener(loopback, rest_routes(private), Access(), is_private=True)
    grpc = GrpcPort(loopback, Services(private).handlers(), limits.body_bytes, is_private=True)
    for port in (rest, grpc):
        owned.push_async_callback(_close, port, asyncio.create_task(port.run()))
    is_multi_model = settings.is_multi_model()
    return ModelServer(rest.port, grpc.port, order.name if is_multi_model else default, is_multi_model)


async def _close(port: Port, running: "asyncio.Task[None]") -> None:
    """Closes a private port at once, since its only clients are gone. The second call skips the wait."""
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
