"""Find out whether a source is one model, a folder of versions, or an archive of SageMaker's."""

import asyncio
import functools
from pathlib import Path

from haizen.app.build import is_like_an_archive, start_by_kind
from haizen.artifacts.kinds import MODEL, kind_for
from haizen.artifacts.versions import Version, list_versions
from haizen.core.model_spec import CompileOrder
from haizen.core.settings import Scaling
from haizen.platforms.sagemaker.front.hosting import OpenArchive, start_handler
from haizen.protocols.tfserving.front.warm_up import warm_up_requests
from haizen.server.control.sources.contents import Contents
from haizen.server.scheduler.deployment import Deployment
from haizen.server.scheduler.server import Server


async def contents_of(server: Server, order: CompileOrder, is_archive: bool) -> Contents:
    if not (is_archive and server.placement.is_local) and not await is_like_an_archive(order):
        return await _of_a_folder(order)
    if not server.placement.is_local:  # Each node of the cluster opens the archive itself.
        return Contents(order)
    archive, scratch = opened = await OpenArchive.of(server, order)
    if archive.script or archive.kind == "toolkit":
        return Contents(order, functools.partial(_start_handler, opened), first_start_folder=scratch)
    if archive.kind == "tensorflow":
        models = {
            own: {n: Version(each) for n, each in found.items()} for own, found in archive.models.items()
        }
        return Contents(order, models=models, unpacked=scratch, warm_up_requests=warm_up_requests)
    inside = order.changed(source=archive.folder or order.source)
    if kind_for(inside) is MODEL:
        return await _of_a_folder(inside, scratch)
    # A snapshot must not link to the unpacked files, so the snapshot is taken of the archive itself.
    return Contents(order, None if archive.folder else start_by_kind, unpacked=scratch)


async def _of_a_folder(order: CompileOrder, unpacked: Path | None = None) -> Contents:
    versions = await asyncio.to_thread(list_versions, order.source) if kind_for(order) is MODEL else {}
    return Contents(order, versions=versions, unpacked=unpacked, warm_up_requests=warm_up_requests)


async def _start_handler(
    opened: OpenArchive, server: Server, order: CompileOrder, deployment: Deployment, scaling: Scaling | None
) -> None:
    """Starts an archive's handler, and gives the unpacked files to the deployment.

    A source that is a folder was not unpacked, so it is opened again from its snapshot.
    """
    if not Path(opened.archive.folder).is_relative_to(opened.scratch):
        opened = await OpenArchive.of(server, order)
    await start_handler(server, order, opened, deployment, scaling)
